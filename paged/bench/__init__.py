"""`paged bench`: the engine in process beside its peers, or any OpenAI-compatible server over HTTP."""
