"""All that vlrl relies on inside vLLM, and the faults there that it mends. It is written for vLLM 0.32.

None of this is vLLM's public interface, so a new release may change any of it. To allow one, check this package against
it, run `make test-vllm`, and widen the `vllm` extra in pyproject.toml.
"""
