"""Dynamo's KV router: it sends a request where its prefix is cached and the load is low."""
