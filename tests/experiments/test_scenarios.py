import data_files as files
import pytest
import torch

from fastcl.experiments import SettingError, run_experiment
from fastcl.experiments.methods.image_network import ImageNetwork
from fastcl.experiments.running.plan import Plan
from fastcl.experiments.scenarios import SCENARIOS
from fastcl.experiments.scenarios.audioset import AUDIOSET_CLASSES
from fastcl.experiments.scenarios.copy_task import copy_hits, copy_loss


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    files.write_mnist(folder / "mnist")
    files.write_tar(folder / "sequences.tar.gz", files.stroke_files())
    files.write_tar(folder / "features.tar.gz", files.audioset_files(AUDIOSET_CLASSES))
    files.write_tar(folder / "cifar-10-binary.tar.gz", files.binary_cifar(10))
    files.write_tar(folder / "cifar-100-python.tar.gz", files.pickled_cifar(100))
    return folder


def setup_of(scenario, data, method=None, **settings):
    plan = Plan(scenario, method, data=data, **settings)
    return plan.setup_of(plan.jobs[0])


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_runs_from_its_published_format(data, name):
    small = {"steps": 2, "hidden_size": 4, "tasks": 2, "test_samples": 8, "curve_points": 1}
    for preset in SCENARIOS[name].presets:
        (run,) = run_experiment(name, data=data, preset=preset, **small).runs
        assert [point["position"] for point in run.curve] == [1, 2]
        assert 0 <= run.final_accuracy <= 1
    assert "quick" in SCENARIOS[name].presets


def test_a_subset_is_marked(data):
    results = run_experiment("split-mnist", "naive", data=data, steps=1, hidden_size=2)
    assert results.notes == ["This is a subset: 200 training samples of the published 60,000."]


def test_copy_asks_for_the_rows_after_the_delimiter():
    tasks = setup_of("copy", None, train_samples=200).stream.tasks
    spans = [(int(t.train.labels.min()), int(t.train.labels.max())) for t in tasks]
    assert spans == [(L - 2, L + 2) for L in (5, 12, 19, 26, 33, 40)]

    x, lengths, y = batch = tasks[0].test.batch(torch.arange(50))
    for inputs, length, targets in zip(x, lengths, y, strict=True):
        L = int(length) // 2
        assert torch.equal(inputs[:L, :7], targets[L + 1 : 2 * L + 1])
        assert inputs[:, 7].nonzero().tolist() == [[L]]
        assert inputs[L:].sum() == 1
    assert copy_hits(torch.zeros_like(y), batch).float().mean() == pytest.approx(0.5, abs=0.04)
    assert len(copy_hits(y, batch)) == 7 * (lengths // 2).sum()
    right_only_where_asked = torch.where(x.any(2, keepdim=True), 99, 198 * y - 99)
    assert copy_hits(right_only_where_asked, batch).all()
    assert copy_loss(right_only_where_asked, batch) < 1e-6


def test_stroke_digits_follow_the_papers_order(data):
    tasks = setup_of("stroke-digits", data).stream.tasks
    assert [task.classes for task in tasks] == [[2, 3], [0, 1], [4, 5], [6, 7], [8, 9]]


@pytest.mark.parametrize("suffix", [0, 3])
def test_class_44_spells_the_papers_digits(data, suffix):
    tasks = setup_of("stroke-sequences", data, suffix=suffix).stream.tasks
    assert tasks[0].test.labels.bincount().tolist() == 100 * [50]
    for task, digits in zip(tasks, [(0, 2, 0, 7, 2), (4, 6, 4, 8, 6)], strict=False):
        (x,), _, _ = task.test.of_classes([43]).batch(torch.tensor([0]))
        starts = x[x[:, 1] == 5, 0] - 1
        assert starts.tolist() == [*digits, *[9] * bool(suffix)]
        assert len(x) == sum(digit + 4 for digit in digits) + suffix
    with pytest.raises(SettingError, match="suffix must be at most 13"):
        setup_of("stroke-sequences", data, suffix=14)


def test_audioset_has_the_papers_scaling(data):
    stream = setup_of("audioset", data).stream
    assert [len(task.classes) for task in stream.tasks] == [10] * 4
    assert stream.tasks[0].test.batch(torch.tensor([1]))[0].unique().tolist() == [(6 - 128) / 128]


def test_permutations_are_shared_by_training_and_test(data):
    tasks = setup_of("permuted-mnist", data).stream.tasks
    for split in ("train", "test"):
        images = [getattr(task, split).batch(torch.tensor([3]))[0].flatten() for task in tasks]
        assert torch.equal(images[2], images[0][tasks[2].train.order])
        assert len({tuple(image.tolist()) for image in images}) == 4
    assert tasks[0].train.order.tolist() == list(range(36))


def test_validation_never_reads_the_test_split(data):
    (task,) = setup_of("permuted-mnist", data, validation=True, tasks=1).stream.tasks
    parts = torch.cat([task.train.images.pixels, task.test.images.pixels])[:, 0]
    assert len(task.test) == 40
    assert sorted(parts.tolist()) == sorted(files.class_images(200, 10, (6, 6))[0].tolist())


@pytest.mark.parametrize(
    ("scenario", "activation", "widths"),
    [
        ("permuted-mnist", "relu", [400, 400, 400, 10]),
        ("permuted-mnist", "kaf", [280, 280, 280, 10]),
        ("split-cifar10", "relu", [32, 32, 64, 64, 10]),
        ("split-cifar10", "kaf", [22, 22, 44, 44, 10]),
        ("split-cifar100", "relu", [64, 64, 128, 128, 100]),
    ],
)
def test_networks_of_the_embedding_paper(data, scenario, activation, widths):
    setup = setup_of(scenario, data, activation=activation)
    network = ImageNetwork(setup.stream, setup.recipe)
    assert [len(layer.weight) for layer in network if hasattr(layer, "weight")] == widths
    assert network(torch.zeros(2, *setup.stream.input_shape)).shape == (2, widths[-1])


def test_a_flag_outranks_a_methods_own_setting(data):
    sizes = [
        setup_of("split-cifar100", data, method, **flags).recipe.memory_size
        for method, flags in [("embedding", {}), ("gem", {}), ("gem", {"memory_size": 7})]
    ]
    assert sizes == [100, 500, 7]


def test_image_methods_with_and_without_the_task(data):
    options = {
        "data": data,
        "steps": 40,
        "hidden_size": 32,
        "learning_rate": 0.01,
        "batch_size": 16,
        "scale_on": "all-tasks",  # Two of these toy patterns say little about the other eight.
    }
    single = run_experiment("split-mnist", ["naive", "replay", "joint", "lwf"], **options)
    assert single.mean("naive") < 0.4
    assert min(single.mean("replay"), single.mean("joint")) > 0.8
    masked = run_experiment("split-mnist", "embedding", task_incremental=True, **options)
    assert masked.mean("embedding") == masked.mean("embedding", "known_task_accuracy") > 0.8


def test_ungated_stack_remembers_only_when_told_the_task(own_file):
    results = run_experiment(own_file, ["a-lmn", "a-lstm", "lstm"], preset="quick")
    for run in results.runs[:2]:
        assert run.accuracy_matrix == [[1, None], [0, 1]]
        assert run.known_task_accuracies == [1, 1]
    assert results.runs[2].accuracy_matrix[1][1] == 1


def test_python_call_leaves_no_trace(own_file, tmp_path):
    before = torch.get_rng_state()
    first, again = (run_experiment(own_file, "naive", steps=4, curve_points=n) for n in (0, 4))
    assert first.runs[0].drift == again.runs[0].drift  # Evaluation does not disturb training.
    assert torch.equal(torch.get_rng_state(), before)
    assert [path.name for path in tmp_path.iterdir()] == [own_file]
    with pytest.raises(SettingError, match="no setting 'stepz'; the nearest are steps"):
        run_experiment(own_file, stepz=1)


def test_divergence_is_named(own_file):
    with pytest.raises(SettingError, match="training diverged in task 0"):
        run_experiment(
            own_file, "naive", steps=20, optimizer="sgd", learning_rate=1e20, clip_norm=0
        )
