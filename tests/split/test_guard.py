import pytest
import torch
from pydantic import ValidationError

from silotune.errors import InputError
from silotune.privacy.stream import SecureStream
from silotune.schema.split import Defence
from silotune.split import link as link_module
from silotune.split import trunk_pb2 as pb
from silotune.split.calibrator import Calibrator
from silotune.split.client import Client
from silotune.split.guard import Guard
from silotune.split.inference import class_logits, greedy_tokens
from silotune.split.jobs import load_split_job, read_examples
from silotune.split.layers import Layers
from silotune.split.mixing import draw_mixture, signed_weights
from silotune.split.step import accumulate, micro_batches
from tests import tiny
from tests.split.rig import client_of, randomise, server, write_job


def guard(positions=64, **keys):
    def front(ids):
        return torch.full((*ids.shape, 16), 2.0)

    defence = Defence(**{"mode": "none"} | keys)
    return Guard(defence, torch.arange(100, 400), tiny.tokenizer("gpt2"), positions, front, SecureStream(bytes(32)))


@pytest.mark.parametrize("sources", [2, 3, 4, 7])
def test_signs_cancel_the_supports_and_the_key_decodes_a_linear_map(sources):
    signs, positive = signed_weights(50, sources, 0.5, SecureStream())
    assert (positive > 0).all()
    assert set(signs.flatten().tolist()) == {-1, 1}
    torch.testing.assert_close(torch.einsum("rm,rms->rs", signs, positive), torch.eye(sources).double()[[0] * 50])

    mixture = draw_mixture(Defence(mode="mixguard", sources=sources, blinding=0.45), 50, SecureStream())
    hidden, trunk = torch.randn(50, sources, 5, 8).double(), torch.nn.Linear(8, 8).double()
    torch.testing.assert_close(mixture.decode(trunk(mixture.mix(hidden))), trunk(hidden[:, 0]))
    assert len({tuple(key.tolist()) for key in mixture.key}) == 50
    assert len(set(mixture.key.argmin(1).tolist())) > 1


@pytest.mark.parametrize("sources", [3, 4, 10])
def test_dense_mixing_is_the_papers_rule_and_treats_every_source_alike(sources):
    stream, ones = SecureStream(bytes(32)), torch.ones(400, sources).double()
    mixture = draw_mixture(Defence(mixing="dense", sources=sources), 400, stream)
    matrix = mixture.matrix
    torch.testing.assert_close(matrix @ matrix.mT, torch.diag_embed(ones))
    torch.testing.assert_close(matrix.sum(2), ones)
    signs, positive = signed_weights(400, sources, 1.0, stream)
    b = matrix @ positive.inverse()
    torch.testing.assert_close(mixture.key, torch.linalg.solve(b.mT, signs))
    assert matrix.square().mean(0).flatten().tolist() == pytest.approx([1 / sources] * sources**2, abs=0.07)
    assert float(matrix.amax(2).mean()) < 0.9


def test_dense_mixing_of_two_texts_is_refused():
    with pytest.raises(ValidationError, match="`sources` to 3 or more"):
        Defence(mixing="dense", sources=2)


@pytest.mark.parametrize("key", ["public", "supports"])
def test_text_that_the_server_can_read_is_no_file_of_records(model_of, tmp_path, key):
    path = write_job(tmp_path, model_of("gpt2"), defence={"mode": "mixguard"})
    (tmp_path / "linked.txt").hardlink_to(load_split_job(path).data.train)
    with pytest.raises(InputError, match=f"data.{key}.*nobody's records"):
        load_split_job(path, overrides=[f"data.{key}=linked.txt"])


def test_secret_supports_replace_the_public_text_everywhere_but_in_calibration(model_of, tmp_path):
    path = write_job(tmp_path, model_of("gpt2"), defence={"mode": "mixguard"}, data={"supports": "secret.txt"})
    (tmp_path / "public.txt").write_text("mild mild mild\n" * 400)
    (tmp_path / "secret.txt").write_text("chest pain today\n" * 400)
    client = Client(load_split_job(path, overrides=["defence.insertion=1.0"]), None)
    line = client.architecture.tokenizer("chest pain today", add_special_tokens=False)["input_ids"]
    layout = client.guard.lay_out([[1] * 12, [1] * 3])
    assert set(layout.ids.flatten().tolist()) == {1, *line}
    assert (client.guard.supports(layout.ids)[..., 1 : len(line)] == torch.tensor(line[1:])).all()
    assert not set(client.guard.passages(8, 8).flatten().tolist()) & set(line)

    (tmp_path / "secret.txt").write_text("chest pain today")
    with pytest.raises(InputError, match=r"`data\.supports` needs 1,000"):
        Client(load_split_job(path), None)


def test_with_a_linear_trunk_mixing_changes_no_loss_gradient_or_answer(model_of, tmp_path, monkeypatch):
    real, matrix = Layers._block, torch.randn(32, 32) / 6
    monkeypatch.setattr(
        Layers,
        "_block",
        lambda self, at, hidden, **more: hidden @ matrix + 1 if at == 1 else real(self, at, hidden, **more),
    )
    job, results = write_job(tmp_path, model_of("llama"), "generation"), []
    with server(model_of("llama"), tmp_path / "state") as address:
        for mixing in ("off", "signed", "dense", "naive"):
            with client_of(job, address, f"defence.mixing={mixing}") as client:
                randomise(client)
                examples = read_examples(client.job).train[:4]
                loss = accumulate(client, 0, micro_batches(examples, 2))
                gradient = torch.cat([tensor.grad.flatten() for tensor in client.tuning.tensors.values()])
                results.append((loss, gradient, greedy_tokens(client, examples, (), 4)))
    plain, *decodable, naive = results
    for mixed in decodable:
        assert mixed[0] == pytest.approx(plain[0], rel=1e-5)
        torch.testing.assert_close(mixed[1], plain[1], rtol=1e-3, atol=1e-5)
        assert mixed[2] == plain[2]
    assert not torch.allclose(naive[1], plain[1], rtol=0.1, atol=1e-3)


def test_secret_tokens_go_between_the_real_ones_and_fill_every_row():
    texts = [list(range(1, 41)), [7, 8, 9]]
    layout = guard(insertion=0.5).lay_out(texts)
    for row, text, places in zip(layout.ids, texts, layout.places, strict=True):
        assert row[places].tolist() == text
        assert places[0] == 0
        assert (row >= 100).sum() == len(row) - len(text)
    assert 50 <= layout.ids.shape[1] <= 64
    assert guard(positions=42, insertion=1.0).lay_out(texts).ids.shape[1] == 42


def test_the_filling_does_not_show_which_tokens_were_inserted():
    layout = guard(insertion=1.0).lay_out([list(range(1, 31)), list(range(1, 21))])
    row = layout.ids[1]
    continued = 100 + (row[-1] - 100 + torch.arange(1 - len(row), 1)) % 300
    assert torch.equal(row[39:], continued[39:])
    assert (row[:39] == continued[:39]).sum() < 3


def test_activation_noise_is_clipped_and_of_the_stated_size():
    noised = guard(activation_noise=0.5).noised(torch.full((64, 32, 16), 1000.0))
    assert noised.mean() == pytest.approx(2.0, rel=0.02)
    assert noised.std() == pytest.approx(1.0, rel=0.02)


def test_gradient_noise_grows_with_the_correction():
    own = guard(gradient_noise=2.0)
    gradient = torch.full((2, 512, 16), 3.0)
    noise = own.gradients(gradient, own.mixture(2), torch.tensor([0.0, 0.9]))[:, 0] - gradient
    assert noise.std((1, 2)).tolist() == pytest.approx([0.6, 6.0], rel=0.04)


def test_the_gradient_baseline_clips_each_row():
    own = guard(gradient_clip=0.5)
    sent = own.gradients(
        torch.stack([torch.full((4, 16), 9.0), torch.full((4, 16), 0.01)]), own.mixture(2), torch.zeros(2)
    )
    assert sent.flatten(1).norm(dim=1).tolist() == pytest.approx([0.5, 0.08])


def test_decoys_give_the_backward_message_full_rank():
    def spectrum(**keys):
        own = guard(mixing="signed", **keys)
        values = torch.linalg.svdvals(
            own.gradients(torch.randn(1, 64, 16), own.mixture(1), torch.zeros(1))[0].flatten(1)
        )
        return values[1:] / values[0]

    assert spectrum().max() < 1e-5
    assert spectrum(decoys=1.0).min() > 0.8


def test_the_seed_reaches_no_secret_and_only_mixtures_leave(model_of, tmp_path, monkeypatch):
    # With the default, light supports, a message is now and then within a tenth of the clean states.
    job = write_job(tmp_path, model_of("gpt2"), defence={"mode": "mixguard", "support_weight": 2.0})
    real, traffic = link_module.wire.to_chunks, []

    def overheard(header, tensor=None):
        if header.session and tensor is not None:
            traffic.append(tensor.detach())
        return real(header, tensor)

    monkeypatch.setattr(link_module.wire, "to_chunks", overheard)
    with server(model_of("gpt2"), tmp_path / "state") as address:
        for _ in range(2):
            torch.manual_seed(0)
            with client_of(job, address, "defence.insertion=0.0") as client:
                example = read_examples(client.job).train[0]
                class_logits(client, [example])
                clean = client.front(torch.tensor([example.ids]))
    first, second = traffic
    assert first.shape == second.shape == (3, *clean.shape[1:])
    assert not torch.allclose(first, second, atol=0.05)
    assert all((message - clean[0]).norm() > 0.1 * clean.norm() for message in first)
    assert set(pb.Dtype.keys()) == {"DTYPE_UNSPECIFIED", "FLOAT32", "BFLOAT16"}


def test_calibration_brings_the_output_closer(model_of, tmp_path):
    job = write_job(tmp_path, model_of("llama"), defence={"mode": "mixguard"})
    with server(model_of("llama"), tmp_path / "state") as address, client_of(job, address) as client:
        before, after = client.calibrate(2048)
    assert after < 0.9 * before


def test_a_few_huge_positions_do_not_spoil_the_calibrator():
    torch.manual_seed(0)
    clean, true = torch.randn(2, 72, 32, 16)
    decoded = true + 0.5 * clean
    true[:64:4, 5, 0] = 2000
    calibrator = Calibrator(16)
    calibrator.fit(decoded[:64], clean[:64], true[:64])
    assert (calibrator(decoded, clean) - true)[64:, 1:].std() < 0.1
