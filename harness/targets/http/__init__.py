"""Any server with OpenAI's completions API. The client and the driver also serve targets that start their own."""
