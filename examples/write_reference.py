"""Writes the outputs and gradients of a torch.nn.LSTM or GRU, for `refrain check --reference FILE`."""

import argparse

import torch
from safetensors.torch import save_file
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


def reference(
    module: torch.nn.RNNBase, x: torch.Tensor, lengths: torch.Tensor | None, with_state: bool
) -> dict[str, torch.Tensor]:
    """Runs `module` on `x` [steps, batch, width], and backwards from random gradients."""
    is_lstm = isinstance(module, torch.nn.LSTM)
    state_shape = (module.num_layers * (1 + module.bidirectional), x.shape[1], module.hidden_size)
    pieces = ("hc" if is_lstm else "h") if with_state else ""
    state = {f"{piece}0": torch.randn(state_shape, dtype=x.dtype, requires_grad=True) for piece in pieces}
    variables = {"input": x.requires_grad_(), **state, **dict(module.named_parameters())}

    initial = (tuple(state.values()) if is_lstm else state["h0"]) if with_state else None
    if lengths is None:
        output, final = module(x, initial)
    else:
        packed, final = module(pack_padded_sequence(x, lengths, enforce_sorted=False), initial)
        output = pad_packed_sequence(packed, total_length=len(x))[0]
    finals = zip(pieces, final if is_lstm else [final], strict=False)
    results = {"output": output} | {f"{piece}_n": value for piece, value in finals}

    flows = {f"grad_{name}": torch.randn_like(value) for name, value in results.items()}
    torch.autograd.backward(list(results.values()), list(flows.values()))
    gradients = {f"grad.{name}": value.grad for name, value in variables.items()}
    return variables | results | flows | gradients | ({} if lengths is None else {"lengths": lengths})


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("file")
    flags.add_argument("--cell", choices=["lstm", "gru"], default="lstm")
    for name, default in {"batch": 3, "steps": 5, "input": 4, "hidden": 6, "layers": 1, "seed": 0}.items():
        flags.add_argument(f"--{name}", type=int, default=default)
    flags.add_argument("--bidirectional", action="store_true")
    flags.add_argument("--ragged", action="store_true", help="give the sequences random lengths")
    flags.add_argument("--state", action="store_true", help="add initial and final states, with their gradients")
    flags.add_argument("--no-bias", action="store_true")
    flags.add_argument("--f64", action="store_true", help="compute and store in double precision")
    args = flags.parse_args()

    torch.manual_seed(args.seed)
    torch.set_default_dtype(torch.float64 if args.f64 else torch.float32)
    kind = torch.nn.LSTM if args.cell == "lstm" else torch.nn.GRU
    module = kind(args.input, args.hidden, args.layers, bias=not args.no_bias, bidirectional=args.bidirectional)
    lengths = torch.randint(1, args.steps + 1, (args.batch,)) if args.ragged else None
    tensors = reference(module, torch.randn(args.steps, args.batch, args.input), lengths, args.state)
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, args.file)


if __name__ == "__main__":
    main()
