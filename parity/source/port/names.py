"""Turn the user's names into identifiers, and keep them apart."""

import builtins
import keyword
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from parity.translation.lines import Member

GLOBALS = frozenset("F nn torch math self build initialize loss optimizer torch_inputs OrderedDict inf nan".split())
# What a variable may not be called: a global, a builtin, a name that the written loops use, or one that Ruff refuses.
LOCALS = GLOBALS - {"loss"} | {"block", "n", "token", "l", "I", "O"} | set(dir(builtins)) - {"input", "id"}
# A variable that a lambda or a comprehension binds starts with this, until the names around it are known.
BOUND = "_b_"
# What an `nn.Module` or an `nn.Sequential` has already.
ATTRIBUTES = frozenset(
    """add_module append apply bfloat16 buffers call_super_init children compile cpu cuda double dump_patches eval
    extend extra_repr float forward get_buffer get_extra_state get_parameter get_submodule half insert ipu
    load_state_dict modules mtia named_buffers named_children named_modules named_parameters parameters pop
    register_buffer register_module register_parameter requires_grad_ set_extra_state set_submodule share_memory
    state_dict to to_empty train training type xpu zero_grad forward_2 forward_3""".split()
)


def identifier(name: str, otherwise: str = "layer") -> str:
    """
    >>> identifier("conv 1/bn"), identifier("3x3"), identifier("class"), identifier("--")
    ('conv_1_bn', 'layer_3x3', 'class_', 'layer')
    """
    letters = (letter if f"_{letter}".isidentifier() else "_" for letter in unicodedata.normalize("NFKC", name))
    word = re.sub("_+", "_", "".join(letters)).strip("_")
    word = word if word.isidentifier() else f"{otherwise}_{word}".rstrip("_")
    return f"{word}_" if keyword.iskeyword(word) else word


def snake_case(name: str) -> str:
    """
    >>> snake_case("MLPBlock2")
    'mlp_block2'
    """
    return re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def camel_case(name: str) -> str:
    return identifier("".join(word[:1].upper() + word[1:] for word in identifier(name, "Net").split("_")), "Net")


def stem(name: str) -> str:
    """A name without the number or the letter that counts it.

    >>> stem("conv2_block11"), stem("layers.0"), stem("block2a")
    ('conv2_block', 'layers', 'block2')
    """
    return re.sub(r"[._]?\d+$|(?<=\d)[a-z]$", "", name)


class Namespace:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = set(taken)

    def add(self, name: str) -> str:
        """The name, with a number after it if it is taken."""
        separator = "_" * name[-1].isdigit()
        options = (f"{name}{separator}{n}" if n > 1 else name for n in range(1, len(self.taken) + 2))
        self.taken.add(chosen := next(option for option in options if option not in self.taken))
        return chosen

    def of_members(self, members: Sequence[Member]) -> dict[Member, str]:
        """The user's names come first. The others are numbered where several are of a kind."""
        names = {member: self.add(identifier(member.name)) for member in members if member.name}
        counts, seen = Counter(member.hint for member in members if not member.name), Counter[str]()
        for member in (member for member in members if not member.name):
            seen[member.hint] += 1
            hint = identifier(member.hint)
            names[member] = self.add(
                f"{hint}{'_' * hint[-1].isdigit()}{seen[member.hint]}" if counts[member.hint] > 1 else hint
            )
        return {member: names[member] for member in members}
