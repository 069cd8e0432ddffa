"""Whole training runs: they follow PyTorch's losses, update in place, and resume exactly."""

import gc

import numpy as np
import pytest
import torch
import transformers

import treadle as td
from treadle import Tensor, models, nn


def cnn():
    def layers(module, relu, pool, flatten):
        return [
            module.Conv2d(2, 4, 3, padding=1, bias=False), module.BatchNorm2d(4), relu, pool,
            module.Conv2d(4, 8, 3, stride=2, padding=1, bias=False), module.BatchNorm2d(8), relu, flatten,
            module.Linear(32, 5),
        ]  # fmt: skip

    ours = layers(nn, Tensor.relu, Tensor.max_pool2d, lambda x: x.flatten(1))
    theirs = torch.nn.Sequential(*layers(torch.nn, torch.nn.ReLU(), torch.nn.MaxPool2d(2), torch.nn.Flatten()))
    batches = [(torch.randn(8, 2, 8, 8), torch.randint(5, (8,))) for _ in range(3)]
    return ours, lambda x: x.sequential(ours), theirs, theirs, batches


def gpt():
    config = transformers.GPT2Config(
        vocab_size=19, n_positions=8, n_embd=16, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
        bos_token_id=0, eos_token_id=0, initializer_range=0.2,
    )  # fmt: skip
    ours, theirs = models.GPT2(config.to_dict()), transformers.GPT2LMHeadModel(config)
    batches = [(rows[:, :-1], rows[:, 1:].flatten()) for rows in torch.randint(19, (3, 4, 9))]
    return ours, lambda x: ours(x).flatten(0, 1), theirs, lambda x: theirs(x).logits.flatten(0, 1), batches


@pytest.mark.parametrize(("is_jitted", "device", "steps"), [(True, "CPU", 20), (False, "REF", 4)])
@pytest.mark.parametrize(
    ("build", "name", "options"),
    [(cnn, "SGD", {"lr": 0.05, "momentum": 0.9}), (gpt, "AdamW", {"lr": 0.01, "eps": 1e-5})],
    ids=["cnn", "gpt"],
)
def test_training_follows_pytorch(build, name, options, is_jitted, device, steps):
    def state_of(module):
        return {key.removeprefix("transformer."): value.numpy() for key, value in module.state_dict().items()}

    def step(x, labels):
        optimizer.zero_grad()
        loss = forward(x).cross_entropy(labels).backward()
        nn.utils.clip_grad_norm_(optimizer.params, 1.0)
        optimizer.step()
        return loss

    torch.manual_seed(0)
    with td.Context(DEV=device), Tensor.train():
        ours, forward, theirs, oracle_forward, batches = build()
        nn.state.load_state_dict(ours, {key: Tensor(value) for key, value in state_of(theirs).items()})
        optimizer = getattr(nn.optim, name)(nn.state.get_parameters(ours), **options)
        oracle = getattr(torch.optim, name)(theirs.train().parameters(), **options)
        run, losses, expected = td.jit(step) if is_jitted else step, [], []
        for x, labels in (batches * steps)[:steps]:
            losses.append(run(Tensor(x.numpy()), Tensor(labels.numpy())).item())
            oracle.zero_grad()
            loss = torch.nn.functional.cross_entropy(oracle_forward(x), labels)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
            oracle.step()
            expected.append(loss.item())
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for key, tensor in nn.state.get_state_dict(ours).items():
        np.testing.assert_allclose(tensor.numpy(), state_of(theirs)[key], atol=1e-3, err_msg=key)


class Run:
    """Every part of its step depends on some state: batches, dropout, running statistics, moments and the rate."""

    def __init__(self, seed, name="AdamW"):
        Tensor.manual_seed(seed)
        self.model = [nn.Linear(4, 8, False), nn.BatchNorm(8, affine=False), Tensor.dropout, nn.Linear(8, 1, False)]
        rate = nn.optim.schedules.warmup(nn.optim.schedules.cosine(0.1, 6), 2)
        options = {"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {}
        self.optimizer = getattr(nn.optim, name)(nn.state.get_parameters(self.model), lr=rate, **options)

    @td.jit
    @Tensor.train()
    def step(self):
        self.optimizer.zero_grad()
        x = Tensor.randn(6, 4)
        loss = (x.sequential(self.model) - x[:, :1]).square().mean().backward()
        self.optimizer.step()
        return loss

    def losses(self, count):
        return [self.step().item() for _ in range(count)]


@pytest.mark.parametrize(
    ("name", "device"), [("AdamW", "CPU"), *((name, "REF") for name in ("SGD", "Adam", "LARS", "LAMB", "Muon"))]
)
def test_resuming_gives_the_same_losses_as_never_stopping(name, device, tmp_path):
    path = tmp_path / "run.safetensors"
    with td.Context(DEV=device):
        whole = Run(0, name)
        whole.losses(3)
        nn.state.save_checkpoint(path, model=whole.model, optimizer=whole.optimizer)
        expected = whole.losses(4)
        for resumed in (Run(1, name), whole):
            nn.state.load_checkpoint(path, optimizer=resumed.optimizer, model=resumed.model)
            assert resumed.losses(4) == expected
    assert not [key for key in nn.state.safe_load(path) if key.startswith("optimizer.params")]


def test_checkpoint_of_another_optimiser_is_refused_and_changes_nothing(tmp_path):
    with td.Context(DEV="REF"):
        nn.state.save_checkpoint(tmp_path / "run", run=Run(0, "SGD"))
        run = Run(1)
        before = nn.state.random_state().tolist(), run.model[0].weight.tolist()
        with pytest.raises(td.ArgumentError, match=r"missing: run.optimizer.exp_avg.0.*unexpected: .*momentum_buffer"):
            nn.state.load_checkpoint(tmp_path / "run", run=run)
        assert (nn.state.random_state().tolist(), run.model[0].weight.tolist()) == before
        with pytest.raises(td.ArgumentError, match=r"epoch \(int\) holds none"):
            nn.state.save_checkpoint(tmp_path / "run", run=run, epoch=3)


def test_jitted_step_updates_parameters_and_moments_in_place():
    weight, target = (Tensor(np.full((512, 512), value, np.float32)) for value in (1, 0))
    optimizer = nn.optim.AdamW([weight], lr=0.1)

    @td.jit
    def step():
        optimizer.zero_grad()
        (weight - target).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gc.collect()
    td.counters.reset()
    before = td.counters.peak_bytes
    for _ in range(3):
        step()
    assert td.counters.peak_bytes - before < weight.nbytes() // 4
    assert weight[0, 0].item() == pytest.approx(0.6, abs=0.01)


def test_running_statistics_do_not_keep_old_batches_alive():
    norm, batch = nn.BatchNorm(4), np.random.default_rng(0).random((4096, 4), np.float32)
    gc.collect()
    td.counters.reset()
    before = td.counters.peak_bytes
    with Tensor.train():
        for _ in range(20):
            norm(Tensor(batch))
    assert td.counters.peak_bytes - before < 6 * batch.nbytes
