"""The forward alone, beside SDPA, compiled flex_attention and ONNX Runtime."""

import argparse
import dataclasses
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional as F

import flash_ext
from bench import measure
from bench.attention import SUITE, Workload
from bench.report import Row


def flex(workload: Workload) -> measure.Run:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    case, keys = workload.case, workload.keys
    rule = {
        "causal": lambda b, h, i, j: j <= i,
        "padding": lambda b, h, i, j: j < (keys + 1) // 2,
        "window": lambda b, h, i, j: (j <= i) & (j > i - 256),
    }.get("causal" if case.causal else case.mask or "")
    blocks = create_block_mask(rule, None, None, case.queries, keys, "cpu") if rule else None
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(*workload.inputs, block_mask=blocks, enable_gqa=bool(case.key_heads))


def onnx_runtime(workload: Workload) -> measure.Run:
    """Its MultiHeadAttention, given keys and values in the layout that spares it a copy."""
    import onnxruntime
    from onnx import TensorProto, helper

    case, (query, key, value) = workload.case, workload.inputs
    given = {"query": query.transpose(1, 2).flatten(2), "key": key, "value": value}
    names = list(given)
    if workload.mask is not None:
        bias = torch.zeros(1, 1, case.queries, workload.keys).masked_fill(~workload.mask, -1e9)
        given["bias"], names = bias, [*names, "", "", "bias"]
    feed = {name: tensor.contiguous().numpy() for name, tensor in given.items()}
    node = helper.make_node(
        "MultiHeadAttention",
        names,
        ["out"],
        domain="com.microsoft",
        num_heads=case.heads,
        unidirectional=int(case.causal),
    )
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape) for name, a in feed.items()
    ]
    graph = helper.make_graph(
        [node], "attention", inputs, [helper.make_tensor_value_info("out", TensorProto.FLOAT, None)]
    )
    model = helper.make_model(
        graph,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # which would slow the next run
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, feed)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-flex", action="store_true", help="it takes long to compile")


def rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for case in SUITE:
        workload = Workload(dataclasses.replace(case, forward_only=True))
        runs = {
            "ours": workload.run(flash_ext.scaled_dot_product_attention),
            "SDPA": workload.run(F.scaled_dot_product_attention),
        }
        if not case.dropout and case.dtype != "float64" and not arguments.no_flex:
            runs["flex"] = flex(workload)
        if (
            not (case.dropout or case.key_heads or case.value_width)
            and case.dtype == "float32"
            and importlib.util.find_spec("onnxruntime")
        ):
            runs["ONNX_Runtime"] = onnx_runtime(workload)
        times = measure.interleaved(runs, arguments.seconds)
        columns = ("ours", "SDPA", "flex", "ONNX_Runtime")
        yield {
            "case": str(case).removesuffix(", forward"),
            **{f"{name}_ms": times[name] * 1e3 if name in times else "" for name in columns},
            "ratio": min(time for name, time in times.items() if name != "ours") / times["ours"],
        }
