"""What real cards and real chat templates bring, imitated on a CPU."""

import subprocess

import pytest
import torch
from transformers import AutoTokenizer

from agent_opd import loading, passes
from agent_opd.chat import Chat
from agent_opd.worlds import InputError
from envs import AlfWorld
from tests.helpers import TEMPLATES, load_policy, sample_batch, small


def first_prompt(chat):
    env = AlfWorld()
    task = env.tasks("validation")[0]
    return chat.prompt(env, task, [], env.reset(task), 2048)


@pytest.mark.parametrize(
    "architecture, plain, tags", [("qwen3", True, 1), ("qwen3", False, 2), ("qwen2", True, 1)]
)
def test_no_thought_is_asked_for_once_the_template_has_closed_it(models, architecture, plain, tags):
    chat = load_policy(small(model=models[architecture], plain_reasoning=plain)).chat
    text = chat.tokenizer.decode(first_prompt(chat).ids)
    assert text.count("<think>") == tags
    assert ("Reason briefly" in text) == (plain and architecture == "qwen3")


@pytest.mark.parametrize("bos, kept", [("<|endoftext|>", 1), ("<|im_start|>", 0)])
def test_a_teachers_text_follows_the_bos_token(models, bos, kept):
    template = "{{ bos_token }}" * kept + TEMPLATES["gpt2"]
    tokenizer = AutoTokenizer.from_pretrained(models["gpt2"], bos_token=bos, chat_template=template)
    prompt = first_prompt(chat := Chat(tokenizer, None))
    told = chat.with_privileged(prompt, "advice", inside=False).ids
    assert told == prompt.ids[:kept] + chat.encode("advice\n\n") + prompt.ids[kept:]


@pytest.mark.parametrize("as_tree", [True, False])
def test_an_old_card_always_gets_a_mask_and_the_same_results(models, monkeypatch, as_tree):
    monkeypatch.setattr(passes, "_follows_mask", lambda _: as_tree)
    policy = load_policy(small(model=models["qwen3"]))
    turn = sample_batch(policy)[0].turns[0]
    greedy, (scores,) = policy.sample([turn.prompt], 0), policy.score([turn])
    monkeypatch.setattr(passes, "_lacks_flash_attention", lambda _: True)
    assert not passes._pad([[5, 6]], "left", torch.device("cpu"))[1].all()
    assert policy.sample([turn.prompt], 0) == greedy
    assert torch.allclose(policy.score([turn])[0], scores, atol=1e-5)


def test_a_base_is_narrowed_before_it_goes_to_the_card_and_cudnn_attention_is_off(
    models, monkeypatch
):
    places, load = [], loading._load

    def noting(loader, name, **options):
        places.append(options.get("device_map"))
        return load(loader, name, **options)

    monkeypatch.setattr(loading, "_load", noting)
    torch.backends.cuda.enable_cudnn_sdp(True)
    settings = small(model=models["qwen3"], lora_rank=2, dtype="bfloat16")
    model, _ = common.load_model(settings, torch.device("meta"))
    assert places[-1] == {"": torch.device("cpu")} and model.device.type == "meta"
    assert model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("name, hidden, warns", [("auto", 0, 1), ("cpu", 0, 0), ("auto", 1, 0)])
def test_a_card_that_torch_cannot_use_is_named_once(monkeypatch, capsys, name, hidden, warns):
    answer = subprocess.CompletedProcess([], 0, "Tesla T4, 535.104\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda _: "nvidia-smi")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: answer)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if hidden else "0")
    loading._warn_of_idle_card.cache_clear()
    assert loading.choose_device(name) == loading.choose_device(name) == torch.device("cpu")
    printed = capsys.readouterr().out
    assert printed.count("Tesla T4, 535.104") == printed.count("pytorch.org") == warns


def test_a_card_too_old_for_this_torch_is_refused(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "V100"}
    answers |= {"get_arch_list": ["sm_75", "sm_90", "sm_100"], "get_device_capability": (7, 5)}
    for name in answers:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: answers[name])
    assert loading.choose_device("auto") == torch.device("cuda")
    answers["get_device_capability"] = (7, 0)
    with pytest.raises(InputError, match=r"no code for the V100.*CUDA 12\.6"):
        loading.choose_device("auto")
