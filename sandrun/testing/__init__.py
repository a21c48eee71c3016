"""`sandrun test`: runs a workflow on the real engine, with stubs for its agents, commands, requests and questions."""
