"""ONNX Runtime's fused LSTM and GRU, in graphs built by hand so that they hold no needless node."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from harness.processes import Json
from harness.shapes import Shape

from .sampling import per_character
from .timing import measure

OPSET = 17
IR_VERSION = 8


class Graph:
    """Its weights are random, since they do not change the time."""

    def __init__(self) -> None:
        self.nodes: list[object] = []
        self.constants: list[object] = []
        self.rng = np.random.default_rng(0)

    def constant(self, values: np.ndarray) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(values, name))
        return name

    def weights(self, *shape: int) -> str:
        return self.constant((self.rng.uniform(-1, 1, shape) / shape[-1] ** 0.5).astype(np.float32))

    def node(self, op: str, *inputs: str, outputs: int = 1, **attributes: object) -> list[str]:
        names = [f"node{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.node("Add", *self.node("MatMul", x, self.weights(inputs, outputs)), self.weights(outputs))[0]

    def recurrent(self, cell: str, x: str, width: int, hidden: int, states: list[str]) -> list[str]:
        """Returns the output `[steps, 1, batch, hidden]`, then the final states."""
        rows = hidden * (4 if cell == "lstm" else 3)
        weights = [self.weights(1, rows, width), self.weights(1, rows, hidden), self.weights(1, 2 * rows)]
        variant = {"linear_before_reset": 1} if cell == "gru" else {}
        return self.node(cell.upper(), x, *weights, "", *states, outputs=1 + len(states), hidden_size=hidden, **variant)

    def session(self, feeds: dict[str, np.ndarray], outputs: list[str], threads: int) -> onnxruntime.InferenceSession:
        declare = helper.make_tensor_value_info
        inputs = [declare(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in feeds.items()]
        results = [declare(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "peer", inputs, results, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def rnn(shape: Json, lengths: list[int] | None, threads: int, seconds: float) -> Json:
    sizes, graph, x = Shape(**shape), Graph(), "x"
    if lengths is not None or sizes.bidirectional:
        raise ValueError("this peer runs one direction over rows of equal length")
    for width in [sizes.input] + [sizes.hidden] * (sizes.layers - 1):
        [output] = graph.recurrent(sizes.cell, x, width, sizes.hidden, [])
        [x] = graph.node("Squeeze", output, graph.constant(np.array([1])))
    feeds = {"x": graph.rng.uniform(-1, 1, (sizes.steps, sizes.batch, sizes.input)).astype(np.float32)}
    session = graph.session(feeds, [output], threads)
    return measure(lambda: session.run(None, feeds), seconds)


def generate(recipe: Json, tokens: int, threads: int, seconds: float) -> Json:
    settings, graph = recipe["model"], Graph()
    cell, hidden, width = settings["cell"], settings["hidden"], settings["embedding"]
    [x] = graph.node("Gather", graph.weights(tokens, width), "token")
    given: list[str] = []
    carried: list[str] = []
    for layer in range(settings["layers"]):
        states = [f"{piece}{layer}" for piece in ("hc" if cell == "lstm" else "h")]
        finals = graph.recurrent(cell, x, width, hidden, states)[1:]
        [x] = graph.node("LayerNormalization", finals[0], graph.weights(hidden), graph.weights(hidden))
        given, carried, width = given + states, carried + finals, hidden
    if settings["dense"]:
        [x], width = graph.node("Relu", graph.dense(x, width, settings["dense"])), settings["dense"]
    feeds = {"token": np.zeros((1, 1), np.int64)} | {name: np.zeros((1, 1, hidden), np.float32) for name in given}
    outputs = [graph.dense(x, width, tokens), *carried]
    session = graph.session(feeds, outputs, threads)

    def next_logits(token: int) -> np.ndarray:
        feeds["token"][0, 0] = token
        logits, *finals = session.run(outputs, feeds)
        feeds.update(zip(given, finals, strict=True))
        return logits

    return per_character(next_logits, seconds)
