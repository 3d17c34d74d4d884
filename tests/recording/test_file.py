import hashlib
import json
import math
import random
import resource
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from parity.errors import CannotCheck
from parity.program.calls import Opaque
from parity.program.nodes import Node, Ref
from parity.recording import container, file
from parity.recording.data import Pass
from tests.recording.held import Held, exactly
from tests.recording.version_1 import PATH as FORMAT_1

PATH = FORMAT_1.with_name("version_2.parity")


def rewrite(path, change):
    """Change a file's description and give it the right checksum, as a faulty writer would."""
    with safe_open(path, "numpy") as opened:
        tree = json.loads(opened.metadata()["parity"])
    change(tree)
    text = json.dumps(tree)
    checksum = np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8)
    save_file({**load_file(path), "sha256": checksum}, path, {"parity": text})


@pytest.fixture
def held():
    return Held(file.read(PATH))


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.parity"
    path.write_bytes(PATH.read_bytes())
    return path


def test_awkward_arrays_and_settings_come_back_exactly(held, path):
    grid = np.arange(12, dtype="float32").reshape(3, 4)
    held.run_passes[0].predicted += [
        *(grid, grid.T, grid[:, ::2], grid[::-1], grid.reshape(4, 3), grid.view("int32"), grid.astype(">f8")),
        *(np.array(2.5), np.zeros((0, 3)), np.zeros((3, 0)), grid > 5, np.broadcast_to(np.uint8(7), (2, 2))),
        np.array([np.nan, -np.inf, -0.0], "float16"),
    ]
    program = held.run_passes[0].program
    program.nodes[0].config = {"z": math.inf, "a": [1, 1.0, True, None, math.nan], "é\ud800": {"$array": "\n"}}
    arguments = (..., slice(Ref(0), None, -1), [(), (1.0,)], 1j, -math.inf, Opaque("Thing"))
    program.nodes.append(Node("odd", arguments, {"ref": {"ref": 3}}, []))
    program.constants[1] = grid
    held.trained.loss = math.nan

    file.write(held, path)

    assert exactly(Held(file.read(path))) == exactly(held)


def test_the_same_recording_gives_the_same_bytes_in_another_process_with_no_framework(held, path, tmp_path):
    script = (
        "import sys; from parity.recording import file; file.write(file.read(sys.argv[1]), sys.argv[2]);"
        "print({'torch', 'tensorflow', 'keras'} & set(sys.modules))"
    )
    file.write(held, path)

    done = subprocess.run([sys.executable, "-c", script, PATH, tmp_path / "again"], capture_output=True, text=True)

    assert done.stdout == "set()\n", done.stderr
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_equal_arrays_are_stored_once(held, path):
    file.write(held, path)
    before, noise = path.stat().st_size, np.frombuffer(random.Random(0).randbytes(100_000), "uint8")
    held.run_passes[0].predicted += [noise.copy() for _ in range(5)]

    file.write(held, path)

    assert 100_000 < path.stat().st_size - before < 110_000


def test_equal_programs_are_stored_once(held):
    with safe_open(PATH, "numpy") as opened:
        tree = json.loads(opened.metadata()["parity"])

    assert len(held.probe_passes) > 2
    assert len(tree["programs"]) == 2  # for inference, and for training


def test_optional_fields_of_a_later_release_are_ignored(held, path):
    def add(tree):
        for part in (tree, tree["outline"], tree["probes"][0], tree["programs"][0], dense(tree)):
            part["later"] = {"anything": [1]}

    rewrite(path, add)

    assert exactly(Held(file.read(path))) == exactly(held)


def test_a_new_file_has_ordinary_permissions(held, path, tmp_path):
    file.write(held, tmp_path / "new.parity")

    assert (tmp_path / "new.parity").stat().st_mode == path.stat().st_mode


def test_only_a_pass_or_two_is_in_memory_at_once(held, path):
    megabyte = 2**20
    held.runs = lambda: (Pass("batch", "rows", [np.full(megabyte, n, "uint8")], [0], [0]) for n in range(30))

    tracemalloc.start()
    try:
        file.write(held, path)
        firsts = [int(one.tensors[0][0]) for one in file.read(path).runs()]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert firsts == list(range(30))
    assert peak < 5 * megabyte


def test_a_recording_without_training_has_none(held, path):
    held.trained = None

    file.write(held, path)

    assert file.read(path).training() is None


@pytest.mark.parametrize("method", ["runs", "training"])
def test_other_weights_cannot_be_run_from_a_file(held, method):
    with pytest.raises(CannotCheck, match="PyTorch's weights cannot be run"):
        getattr(file.read(PATH), method)(held.weights)


@pytest.mark.parametrize(
    ("tensor", "cause"), [(np.array(["text"]), "cannot hold arrays of type str"), (1.0, "would not be a valid")]
)
def test_what_could_not_be_read_back_is_not_written(held, path, tensor, cause):
    held.run_passes[-1].predicted.append(tensor)

    with pytest.raises(CannotCheck, match=cause):
        file.write(held, path)

    assert [left.read_bytes() for left in path.parent.iterdir()] == [PATH.read_bytes()]


@pytest.mark.parametrize("room", [100, -100], ids=["while recording", "while saving"])
def test_running_out_of_room_leaves_the_old_file(held, path, room):
    file.write(held, path)
    room %= path.stat().st_size
    path.write_bytes(PATH.read_bytes())
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CannotCheck, match=r"cannot write .*model\.parity: .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            file.write(held, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    assert [left.read_bytes() for left in path.parent.iterdir()] == [PATH.read_bytes()]


def test_the_size_limit_is_met_before_the_data_is_touched(held, path):
    with path.open("r+b") as sparse:
        sparse.truncate(container.MAX_BYTES + 1)
    with pytest.raises(CannotCheck, match="over the limit of 16 GiB"):
        file.read(path)
    path.unlink()

    held.run_passes[0].tensors.append(np.broadcast_to(np.float32(0), (2**20, 2**20)))
    with pytest.raises(CannotCheck, match=r"an array of shape .* over the limit"):
        file.write(held, path)

    held.outline.weights[0].shape = [2**20, 2**20]
    with pytest.raises(CannotCheck, match=r"a model of .* parameters is over the limit"):
        file.write(held, path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:200], "ends inside its header"),
        (lambda data: data[:-10], "10 bytes too short"),
        (lambda data: data.replace(b"\n", b"\r\n"), "git"),
        (lambda data: data + b"\r\n", "2 bytes too long, as when git converts line endings"),
        (lambda data: data[:-50] + bytes([data[-50] ^ 1]) + data[-49:], "an array of shape .* checksum"),
        (lambda data: data.replace(b"Dense", b"Dunce", 1), "description does not match its checksum"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
        (lambda data: b"PK\x03\x04" + bytes(100), "is not a recording"),
    ],
)
def test_damage_is_refused_with_its_cause(path, damage, cause):
    path.write_bytes(damage(path.read_bytes()))

    with pytest.raises(CannotCheck, match=cause):
        file.read(path)


def test_other_files_are_named_for_what_they_are(path, tmp_path):
    save_file({"weight": np.ones(3)}, path)

    for other, cause in [(path, "but not a recording"), (tmp_path, "Is a directory"), (tmp_path / "no", "No such")]:
        with pytest.raises(CannotCheck, match=cause):
            file.read(other)


def dense(tree):
    return tree["programs"][0]["nodes"][0]["body"][-1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tree: tree.update(version=4, outline=None), "newer recording format 4.*upgrade"),
        (lambda tree: tree.update(needs=["holograms"]), "uses 'holograms'.*upgrade"),
        (lambda tree: tree.pop("version"), "no format version"),
        (lambda tree: tree["outline"].update(rows="8"), r"Expected `int`, got `str` - at `\$.outline.rows`"),
        (lambda tree: tree["runs"][0].update(outputs=[999]), "refers to tensor 999 of"),
        (lambda tree: dense(tree).update(args=[{"ref": -1}]), "refers to value -1 of"),
        (lambda tree: dense(tree).update(args=[{"eval": "1"}]), "a program is not valid"),
        (lambda tree: dense(tree).update({"class": "os.system"}), "a program is not valid"),
        (lambda tree: dense(tree).update(outputs="all"), "a program is not valid"),
        (lambda tree: dense(tree).update(kind="Bidirectional"), "cannot be divided into steps"),
        (lambda tree: tree["runs"][0].update(program=7), "refers to program 7"),
        (lambda tree: tree["runs"][0]["stored"].pop(), "do not have the shapes in its program"),
        (lambda tree: dense(tree)["weights"].update(kernel=99), "refers to weight 99 of"),
        (lambda tree: tree["training"]["forward"].update(inputs=[999]), "refers to tensor 999 of"),
        (lambda tree: tree["training"]["updates"][0]["weights"].pop(), "weights in a training step"),
        (lambda tree: tree["probes"][0]["draws"].pop(), "draws in pass"),
        (lambda tree: tree["weights"].reverse(), "do not have the shapes"),
        (lambda tree: tree["weights"][0].update({"$array": "gone"}), "array 'gone' is missing"),
        (lambda tree: tree.update(probes=[]), "lacks the probes"),
    ],
)
def test_a_wrong_description_is_refused_when_the_file_is_opened(path, change, cause):
    rewrite(path, change)

    with pytest.raises(CannotCheck, match=cause):
        file.read(path)


@pytest.mark.parametrize("name", ["version_2.parity", "version_3.parity"])
def test_fuzzed_bytes_are_always_refused(path, name):
    original, rng = PATH.with_name(name).read_bytes(), random.Random(0)
    for _ in range(600):
        data = bytearray(original)
        at = rng.randrange(rng.choice([16, len(data), len(data), len(data)]))
        match rng.randrange(4):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 3:
                del data[at : at + rng.choice([1, 8, len(data)])]
        path.write_bytes(data)

        with pytest.raises(CannotCheck):
            file.read(path)


@pytest.mark.parametrize("original", [FORMAT_1, PATH], ids=["format 1", "format 2"])
def test_fuzzed_descriptions_are_refused_or_read_to_the_end(path, original):
    rng = random.Random(0)

    def change(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
            change(node[key])
        elif rng.random() < 0.3:
            del node[key]
        else:
            node[key] = rng.choice([None, -1, 10**30, math.nan, True, "", [], [[]], {}, {"$array": []}])

    refused = 0
    for _ in range(200):
        path.write_bytes(original.read_bytes())
        rewrite(path, change)
        try:
            recording = file.read(path)
        except CannotCheck:
            refused += 1
        else:
            assert all(one.parts is not None for one in Held(recording).probe_passes)

    assert 100 < refused < 200  # the rest changed a free value, such as a setting
