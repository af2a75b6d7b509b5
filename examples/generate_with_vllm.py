"""Generate with vLLM on our kernels, from an MXFP4 checkpoint or from a bfloat16 one.

python examples/generate_with_vllm.py HuggingFaceTB/SmolLM2-135M-Instruct

Nothing imports mxfp4_linear: vLLM finds the installed package. docs/serving.md has the servers.
"""

import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":  # vLLM's workers import this file again
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} MODEL")
    llm = LLM(sys.argv[1], quantization="mxfp4_linear")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (reply,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=32))
    print("Answer:", reply.outputs[0].text)
