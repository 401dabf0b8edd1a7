"""Placement: the contract for policies, round robin, and Dynamo's KV router."""
