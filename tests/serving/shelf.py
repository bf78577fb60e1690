"""A real server with many checkpoints, a trainer that writes more, and stock servers."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event

import openai
import pytest
import torch
from serving.server import Server, counting

TEMPLATE = "{% for m in messages %}{{ m.content }} {% endfor %}"
MESSAGES = [{"role": "user", "content": "10 11 12"}]


def write(kind, models, folder, step, tokenizer=(), generation=None):
    """Writes a model that counts by `step`, with these settings."""
    counting(kind, models, folder, step)
    path = folder / "tokenizer_config.json"
    given = json.loads(path.read_text()) | {"chat_template": TEMPLATE}
    given |= {"eos_token": "511", "extra_special_tokens": ["100", "511"]} | dict(tokenizer)
    path.write_text(json.dumps(given))
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def ask(client, name, is_streaming=False):
    """Returns a chat's tokens, how it has ended, and the logprobs of its first step."""
    given = {"model": name, "messages": MESSAGES, "max_tokens": 3, "temperature": 0}
    answer = client.chat.completions.create(
        **given, logprobs=True, top_logprobs=4, stream=is_streaming
    )
    parts = list(answer) if is_streaming else [answer]
    assert {part.model for part in parts} == {name}
    steps = [s for part in parts if (found := part.choices[0].logprobs) for s in found.content]
    logprobs = [each.logprob for each in steps[0].top_logprobs]
    return [step.token for step in steps], parts[-1].choices[0].finish_reason, logprobs


def is_same(answer, expected):
    """A batch rounds otherwise than a request alone."""
    return answer[:2] == expected[:2] and answer[2] == pytest.approx(
        expected[2], rel=0.02, abs=0.02
    )


def stock_answers(folders, env):
    """Starts a stock server on each folder, by its name."""

    def answer(name):
        with closing(Server(folders[name], ["--served-model-name", name], env)) as stock:
            stock.wait()
            return ask(stock.openai, name)

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(folders, pool.map(answer, folders), strict=True))


def train(base, output, kept, saves, after_save):
    """Has `Trainer` save so many checkpoints and remove all but two. Copies stay in `kept`."""
    import transformers

    class Copier(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            name = f"checkpoint-{state.global_step}"
            shutil.copytree(output / name, kept / name)
            after_save(f"{output.name}/{name}", kept / name)

    tokens = torch.arange(10, 400, 7)
    steps = {"max_steps": saves, "save_steps": 1, "save_total_limit": 2, "learning_rate": 0.004}
    settings = transformers.TrainingArguments(output, use_cpu=True, report_to=[], **steps)
    transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(base),
        settings,
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 8,
        processing_class=transformers.AutoTokenizer.from_pretrained(base),
        data_collator=transformers.default_data_collator,
        callbacks=[Copier],
    ).train()


def mixed_requests(server, names, meanwhile, clients=4):
    """Has clients ask for `names`, which may grow, until `meanwhile` returns. Some hang up."""
    has_ended, answers = Event(), []

    def client(seed):
        rng, own = random.Random(seed), server.openai
        while not has_ended.is_set():
            name = rng.choice(names)
            try:
                if rng.random() < 0.15:
                    long = {"model": name, "prompt": "1", "max_tokens": 400, "temperature": 0}
                    own.with_options(timeout=rng.random()).completions.create(
                        **long, stream=True
                    ).close()
                answers.append((name, ask(own, name, is_streaming=rng.random() < 0.6)))
            except openai.APITimeoutError:
                pass
            except (openai.NotFoundError, openai.BadRequestError) as error:
                # Only the trainer's come and go.
                assert "checkpoint-" in name, error

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, seed) for seed in range(clients)]
        try:
            meanwhile(answers)
        finally:
            has_ended.set()
        for each in running:
            each.result()
    return answers


def assert_as_stock_while_training(server, runs, folders, saves, stock_env):
    """`folders` has the checkpoints that are served already, by their names."""
    names, folders = list(folders), dict(folders)

    def meanwhile(answers):
        def after_save(name, copy):
            names.append(name), folders.update({name: copy})
            answers.append((name, ask(server.openai, name)))

        train(server.model, runs / "sft", runs.with_name("kept"), saves, after_save)
        answers += [(name, ask(server.openai, name)) for name in names if "sft/" not in name]

    answers = mixed_requests(server, names, meanwhile)
    expected = stock_answers(folders, stock_env)
    for name, answer in answers:
        # No other checkpoint would have given it.
        assert [other for other in expected if is_same(answer, expected[other])] == [name]
    return len(answers)
