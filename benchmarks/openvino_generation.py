"""An OpenVINO GenAI pipeline. Runs in a peer worker."""

from functools import partial

import numpy as np
import openvino
import openvino_genai


def _measure_rates(pipeline, context_length, token_count):
    # A new prompt in each call, because the pipeline caches prefixes.
    prompt = openvino.Tensor(np.random.randint(100, 30000, (1, context_length)))
    metrics = pipeline.generate(prompt, max_new_tokens=token_count + 1, ignore_eos=True, do_sample=False).perf_metrics
    return context_length * 1e3 / metrics.get_ttft().mean, 1e3 / metrics.get_tpot().mean


def create_pipeline(directory, context_length, token_count, thread_count):
    pipeline = openvino_genai.LLMPipeline(directory, "CPU", INFERENCE_NUM_THREADS=thread_count)
    _measure_rates(pipeline, context_length=8, token_count=1)  # warm-up
    return {"OpenVINO GenAI": partial(_measure_rates, pipeline, context_length, token_count)}
