"""Replays a module's calls as CUDA graphs. docs/graphs.md says when, and architecture.md how."""
