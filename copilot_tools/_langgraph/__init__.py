"""Every use of LangGraph that is beta, undocumented or internal, by topic.

Each name here has a test of the same name in `tests/test_langgraph.py`, so an upgrade of LangGraph
that breaks one says which.
"""
