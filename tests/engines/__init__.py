"""The plugins, inside the real vLLM and SGLang. docs/testing.md says how these tests run."""
