"""The text commands, joined by pipes and files as their users join them."""

import json

import pytest


@pytest.mark.parametrize(
    ("suite", "options", "passed"),
    [("tokenize", ["--tokenizer", "synth:mini"], 313), ("frame", [], 24), ("parse", [], 62)],
)
def test_own_answers_pass(step5, suite, options, passed):
    answers = step5(suite, "--jsonl", *options, input=step5("text-cases", suite).stdout).stdout
    assert (
        f"({passed} passed, 0 failed" in step5("check-text", suite, *options, input=answers).stdout
    )


def failures(step5, suite, answers):
    lines = "".join(json.dumps(answer) + "\n" for answer in answers)
    report = json.loads(step5("check-text", suite, "--json", "-", input=lines, status=1).stdout)
    return {case["name"] for case in report["cases"] if case["status"] == "failed"}


def lines_of(done):
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def test_decoding_each_token_alone_is_caught(step5):
    decode = "tokenize", "--tokenizer", "synth:mini", "--decode", "--jsonl"
    cases = step5("text-cases", "detokenize")
    step5("check-text", "detokenize", input=step5(*decode, "--stream", input=cases.stdout).stdout)
    answers = []
    for case in lines_of(cases):
        alone = "".join(json.dumps({"ids": [each]}) + "\n" for each in case["ids"])
        answers.append({"deltas": [line["text"] for line in lines_of(step5(*decode, input=alone))]})
    assert "tree-and-rare-kanji" in failures(step5, "detokenize", answers)
    at_once = [{"deltas": [case["expect"]]} for case in lines_of(cases)]
    assert len(failures(step5, "detokenize", at_once)) == len(at_once)


def test_reasoning_that_is_lost_beside_a_call_is_caught(step5):
    cases = lines_of(step5("text-cases", "parse"))
    for case in cases:
        kept = (d[d.find("</think><tool_call>") :] if "</think><tool_call>" in d else d
                for d in case.get("deltas", []))  # fmt: skip
        case["output"] = "".join(kept) or case["output"]
    lines = "".join(json.dumps(case) + "\n" for case in cases)
    answers = lines_of(step5("parse", "--jsonl", input=lines))
    assert failures(step5, "parse", answers) == {"reasoning-beside-both-markers"}


def test_an_escaped_slash_is_caught(step5):
    answers = lines_of(step5("frame", "--jsonl", input=step5("text-cases", "frame").stdout))
    escaped = [{"prompt": answer["prompt"].replace("a/b", "a\\/b")} for answer in answers]
    assert failures(step5, "frame", escaped) == {"escapes-slash"}


def test_a_call_in_the_reasoning_is_a_problem_and_may_be_recovered(step5):
    cases = step5("text-cases", "parse")
    answers = lines_of(step5("parse", "--jsonl", input=cases.stdout))
    at = [case["id"] for case in lines_of(cases)].index("call-without-think-close")
    assert [(each["kind"], each["offset"]) for each in answers[at]["problems"]] == [
        ("malformed", 20)
    ]
    call = {"name": "find_shelf", "arguments": {"label": "oak"}}
    answers[at] = {"reasoning": "I should look it up.", "tool_calls": [call]}
    step5("check-text", "parse", input="".join(json.dumps(answer) + "\n" for answer in answers))
    call["arguments"] = {}
    assert failures(step5, "parse", answers) == {"call-without-think-close"}


def test_a_newline_after_think_is_shown(step5):
    answers = step5("frame", "--jsonl", input=step5("text-cases", "frame").stdout).stdout
    wrong = answers.replace('<think>"}', '<think>\\n"}', 1)
    report = json.loads(step5("check-text", "frame", "--json", "-", input=wrong, status=1).stdout)
    [failure] = [case for case in report["cases"] if case["status"] == "failed"]
    assert failure["name"] == "user-only"
    assert failure["detail"].endswith('expected the end, found "\\n" (U+000A)')


def test_a_written_checkpoint_has_the_synthetic_tokenizer(step5, mini_folder):
    text = "Name 1234 trees.\n<think>"
    ids = step5("tokenize", "--tokenizer", mini_folder, "--text", text).stdout
    assert ids.endswith(" 128798\n")
    assert step5("tokenize", "--tokenizer", "synth:mini", "--decode", input=ids).stdout == text


def test_a_cut_off_call_does_not_pass(step5):
    done = step5("parse", input="</think><tool_call>\n<function=f>\n<parameter=a>\n1", status=1)
    assert "problem = truncated call at offset 8" in done.stdout


def test_generate_prints_the_hash_that_record_prints(step5, mini_folder, tmp_path):
    model = ["--model", mini_folder]
    done = step5("generate", *model, "--prompt", "Hi", "--max-tokens", 3, "--json", "-")
    result = json.loads(done.stdout)
    assert (len(result["ids"]), result["end"]) == (3, "max_tokens")
    tokens = tmp_path / "tokens.json"
    tokens.write_text(json.dumps(result["prompt_ids"] + result["ids"][:-1]))
    recorded = step5("record", *model, "--tokens", tokens, "--digest", tmp_path / "digest.json")
    assert recorded.stdout == f"logits_hash = {result['logits_hash']}\n"


def test_bad_input_is_located(step5, tmp_path):
    path = tmp_path / "input"
    path.write_bytes(b"ab\nc\xff")
    assert "line 2, offset 1" in step5.refusal("tokenize", "--tokenizer", "synth:mini", path)
    assert "line 2, offset 10" in step5.refusal("parse", "--jsonl", input='\n{"output":}')
    assert "exactly one of" in step5.refusal("generate", "--model", "synth:mini")
