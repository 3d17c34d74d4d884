"""The command line. A flag that sets a field of `Pair` has that field's name, and is absent unless it is given."""

import argparse
from pathlib import Path

_SPEC = """\
SPEC is file.py:name or package.module:name: the thing itself, or a class or
function that makes it with no arguments. --keras also takes a saved model
(.keras, .h5, .json) or a recording (.parity)."""
_STATUS = "Exit status: 0 match, 1 mismatch, 2 could not check."


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="parity",
        description="Show that a Keras model and its PyTorch port compute the same thing, or say where and why not.",
        epilog=_STATUS,
        allow_abbrev=False,
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose.capitalize()[0]}{purpose[1:]}.",
            epilog=epilog,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    check = command("check", "compare Keras models with their PyTorch ports", f"{_SPEC}\n\n{_STATUS}")
    port = command("port", "write a Keras model in PyTorch, with its weights, and check it", f"{_SPEC}\n\n{_STATUS}")
    convert = command("convert", "check, and after a match write the other side's weights", f"{_SPEC}\n\n{_STATUS}")
    record = command("record", "save the Keras side, so that later checks need no TensorFlow", _SPEC)
    explain = command("explain", "describe a rule, or list the rules")

    _add_names(check, "twins, or pairs under [tool.parity] (default: all, with those of nested projects)")
    check.add_argument("--bundled", action="store_true", help="check the twins that ship with the package")
    for writer in (port, convert, record):
        _add_names(writer, "one twin or listed pair, in place of the SPECs")
    _add_output(
        convert, "FILE", ".safetensors, .pt or .pth for PyTorch; .keras or .weights.h5 for Keras", required=True
    )
    convert.add_argument("--force", action="store_true", help="let weights that may be untrained replace a file")
    _add_output(record, "FILE.parity", "it will hold the model's weights and inputs (default: the pair's recording)")
    _add_output(port, "FILE.py", "FILE.safetensors is written beside it (default: the pair's PyTorch file)")
    port.add_argument("--force", action="store_true", help="replace existing files")
    port.add_argument("--torch-logits", action="store_true", help="leave Keras's final softmax or sigmoid out")
    _add_reports(port)
    for each in (check, port, convert, record):
        _add_keras_side(each)
    for each in (check, convert):
        _add_torch_side(each)
        _add_judging(each)
        _add_reports(each)
    _add_editing(check)
    explain.add_argument("rule", nargs="?", default=None, metavar="RULE")
    return top


def _add_names(command: argparse.ArgumentParser, purpose: str) -> None:
    command.add_argument("names", nargs="*", default=[], metavar="NAME", help=purpose)


def _add_output(command: argparse.ArgumentParser, metavar: str, purpose: str, required: bool = False) -> None:
    command.add_argument("-o", "--output", type=_path, required=required, metavar=metavar, help=purpose)


def _add_keras_side(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("Keras and the data").add_argument
    add("--keras", type=_text, metavar="SPEC", help="the Keras model")
    add("--keras-weights", type=_text, metavar="FILE", help=".weights.h5, .h5 or .keras to load into it")
    add("--keras-python", type=_text, metavar="PATH", help="the interpreter to run the Keras side in")
    add("--inputs", type=_text, metavar="FILE", help=".npy, .npz[:NAME], .csv, .pt or a SPEC (default: made up)")
    add("--targets", type=_text, metavar="FILE", help="the same, for the training check")
    add("--seed", type=_seed, metavar="N", help="for fresh weights, probes and made-up inputs (default: 0)")
    add(
        "--reference",
        choices=("keras", "torch"),
        help="the side that is right; fixes are for the other (default: the one whose weights are used, else keras)",
    )


def _add_torch_side(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("PyTorch").add_argument
    add("--torch", type=_text, metavar="SPEC", help="the PyTorch model")
    add("--torch-weights", type=_text, metavar="FILE", help=".pt, .pth, .ckpt or .safetensors to load into it")
    add("--torch-loss", type=_text, metavar="SPEC", help="(output, target) -> scalar, for the training check")
    add("--torch-optimizer", type=_text, metavar="SPEC", help="(parameters) -> Optimizer, for the training check")
    add("--torch-inputs", type=_text, metavar="SPEC", help="a function from Keras's inputs to its arguments")
    add("--torch-logits", action="store_true", help="it returns the scores before Keras's final softmax or sigmoid")


def _add_judging(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("the check").add_argument
    add(
        "--weights",
        choices=("keras", "torch", "own"),
        help="whose weights go to the other side (default: keras; own with --torch-weights)",
    )
    add(
        "--mapping", type=_mapping_entry, action="append", metavar="LAYER=MODULE", help="pin a pairing; may be repeated"
    )
    add("--ignore", type=_text, action="append", metavar="RULE[:LAYER]", help="waive a rule; may be repeated")


def _add_editing(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("editing the port").add_mutually_exclusive_group().add_argument
    add("--diff", action="store_true", help="print the edits that were tried and work, and change no file")
    add("--fix", action="store_true", help="make those edits")
    add("--watch", action="store_true", help="check again at each save, until Ctrl-C")


def _add_reports(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("reports").add_argument
    add("--json", type=_destination, metavar="FILE", help="JSON; - is standard output")
    add("--junit", type=_destination, metavar="FILE", help="JUnit XML")
    add("--html", type=_destination, metavar="FILE", help="one self-contained page")


def _text(text: str) -> str:
    if not text:  # an unset shell variable must not read as "not given"
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _path(text: str) -> Path:
    """It is made absolute now, because a model may change the current folder."""
    return Path(_text(text)).absolute()


def _destination(text: str) -> Path | str:
    return text if text == "-" else _path(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def _mapping_entry(text: str) -> tuple[str, str]:
    layer, equals, module = text.rpartition("=")
    if not (layer and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KERAS_LAYER=TORCH_MODULE")
    return layer.strip(), module.strip()
