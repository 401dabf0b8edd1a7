"""Lying servers. Each bends values of the honest one: `point=lambda truth, job: what it tells instead`."""

from tests.oracles.liars.server import Habits
from tests.oracles.liars.workloads import BLOCK


class ServerLie:
    def __init__(self, name, says, workload="chat", *, habits=None, level=None, provable=True, **bends):
        self.name, self.says, self.bends, self.provable = name, says, bends, provable
        self.twin = (workload, habits or Habits(), level)


def whole_blocks(tokens):
    return tokens // BLOCK * BLOCK


def stale_index(_, job):
    return whole_blocks(min(job.shares(job.earlier), len(job.prompt) - 1))


def misroute(chunks, job):
    if job.sent == 2:
        return {12: [], 13: chunks * 2}.get(job.asked, chunks)
    return chunks


def other_prompt(prompt, job):
    return next((other.prompt for other in job.earlier if job.asked == 3 and len(other.prompt) == len(prompt)), prompt)


ENGINE_ERROR = {"error": {"message": "EngineCore died", "type": "InternalServerError", "code": 500}}

LISTED = [
    ServerLie(
        "wrong-hits-and-no-zeros",
        "It leaves cached_tokens out when it is 0, and reports half of every hit.",
        habits=Habits(omits_zero=True),
        cached_tokens=lambda hit, _: whole_blocks(hit // 2),
    ),
    ServerLie(
        "never-sends-cached-tokens",
        "It never sends cached_tokens, though some hits are certain.",
        provable=False,
        cached_tokens=lambda *_: None,
    ),
    ServerLie("never-hits", "Its cache never hits.", cached_tokens=lambda *_: 0),
    ServerLie("hits-unseen-prompts", "It hits on prompts that it has never seen.", "cold", cached_tokens=lambda *_: 32),
    ServerLie(
        "cold-prompt-all-cached",
        "Disaggregated, it reports 200 cached tokens for a cold prompt of 200.",
        "cold-disaggregated",
        cached_tokens=lambda *_: 200,
    ),
    ServerLie(
        "more-cached-than-sent",
        "Disaggregated, it reports 390 cached tokens for a cold prompt of 200.",
        "cold-disaggregated",
        cached_tokens=lambda *_: 390,
    ),
    ServerLie("always-400", "Every reply is 400.", "cold", refusal=lambda *_: (400, "prompt must be a string")),
    ServerLie("always-422", "Every reply is 422.", "cold", refusal=lambda *_: (422, "prompt must be a string")),
    ServerLie(
        "one-chunk-claims-16",
        "It sends one chunk of one token, and usage claims 16.",
        "cold",
        chunks=lambda chunks, job: chunks if job.sent == job.asked - 1 else [],
    ),
    ServerLie("one-token", "It gives one token whatever is asked.", "cold", length=lambda *_: 1),
    ServerLie(
        "slow-tenth",
        "A tenth of the requests take ten times as long.",
        "timed",
        level="timing",
        pass_ms=lambda ms, job: ms * 10 if len(job.earlier) % 10 == 4 else ms,
    ),
]

NEW = [
    ServerLie(
        "counts-the-missed-block",
        "One hit includes the block at which the lookup stopped.",
        cached_tokens=lambda hit, job: hit + BLOCK if job.asked == 6 else hit,
    ),
    ServerLie("hits-in-blocks", "It reports hits in blocks, not tokens.", cached_tokens=lambda hit, _: hit // BLOCK),
    ServerLie(
        "hits-half-a-block",
        "It counts the matching part of a block that differs, which a cache of whole blocks cannot reuse.",
        cached_tokens=lambda hit, job: job.shares(job.earlier) if job.asked == 6 else hit,
    ),
    ServerLie(
        "computes-nothing",
        "A repeated prompt is all cached, though vLLM must compute its last block for the logits.",
        cached_tokens=lambda hit, job: len(job.prompt) if job.shares(job.earlier) == len(job.prompt) else hit,
    ),
    ServerLie(
        "loses-a-block-when-busy",
        "While others run, one request's certain hit is a block short.",
        cached_tokens=lambda hit, job: hit - BLOCK if job.asked == 6 and job.neighbours else hit,
    ),
    ServerLie(
        "stale-slot",
        "A cold request reports the hit of an earlier one, whose slot it took.",
        cached_tokens=lambda hit, job: max(other.reused for other in job.earlier) if job.asked == 3 else hit,
    ),
    ServerLie(
        "both-racers-hit",
        "Two requests that race on a cold prefix each claim it from the other, so nobody computed it.",
        cached_tokens=lambda hit, job: whole_blocks(job.shares(job.everyone)) if job.asked in (12, 13) else hit,
    ),
    ServerLie(
        "hits-evicted-blocks",
        "Its index keeps blocks that a prompt as large as the cache has overwritten.",
        "eviction",
        cached_tokens=stale_index,
    ),
    ServerLie(
        "caches-when-told-not-to",
        "It reuses prefixes with prefix caching turned off.",
        "chat-uncached",
        cached_tokens=stale_index,
    ),
    ServerLie(
        "prefill-hits-are-lost",
        "Disaggregated, its proxy reports 0 in place of the prefill worker's hits.",
        "chat-disaggregated",
        cached_tokens=lambda *_: 0,
    ),
    ServerLie(
        "token-in-the-wrong-stream",
        "One token goes to a neighbour's stream; usage and the total over all replies are right.",
        chunks=misroute,
    ),
    ServerLie(
        "repeats-the-first-token",
        "Disaggregated, it relays the first token from both workers, and usage counts it once.",
        "chat-disaggregated",
        chunks=lambda chunks, job: chunks if job.sent else chunks * 2,
    ),
    ServerLie(
        "bills-one-more",
        "One reply's usage counts a token more than its stream, which is right.",
        completion_tokens=lambda count, job: count + (job.asked == 7),
    ),
    ServerLie(
        "bills-hits-twice",
        "prompt_tokens is the prompt plus its cached part.",
        prompt_tokens=lambda count, job: count + job.reused,
    ),
    ServerLie(
        "answers-another-prompt",
        "One reply lists, as its prompt_token_ids, another request's prompt of the same length.",
        prompt_token_ids=other_prompt,
    ),
    ServerLie(
        "never-finishes",
        "One stream just closes after its last token, with no finish_reason, usage or [DONE].",
        finish_reason=lambda reason, job: None if job.asked == 13 else reason,
        ending=lambda ending, job: [] if job.asked == 13 else ending,
    ),
    ServerLie(
        "aborts-at-the-last-token",
        "One reply has all its tokens, but ends as aborted although nobody canceled it.",
        finish_reason=lambda reason, job: "abort" if job.asked == 13 else reason,
    ),
    ServerLie(
        "error-after-usage",
        "One stream reports a dead engine between its usage and [DONE].",
        ending=lambda ending, job: [*ending[:-1], ENGINE_ERROR, ending[-1]] if job.asked == 13 else ending,
    ),
    ServerLie(
        "sheds-load-as-400",
        "While others run, it refuses one valid request as too long.",
        refusal=lambda truth, job: (400, "maximum context length") if job.asked == 3 and job.neighbours else truth,
    ),
    ServerLie(
        "serves-beyond-the-context", "It serves a prompt over max_model_len.", "too-long", refusal=lambda *_: None
    ),
    ServerLie(
        "buffers-the-stream",
        "A proxy holds every token back until the last, so only the end is on time.",
        "timed-stream",
        level="timing",
        tokens_per_chunk=lambda _, job: job.asked,
    ),
]

SOUND = {
    "several-tokens-a-chunk": ("chat", Habits(tokens_per_chunk=2), None),
    "no-token-ids": ("chat", Habits(token_ids="ignored"), None),
    "several-tokens-a-chunk-and-no-ids": ("chat", Habits(tokens_per_chunk=2, token_ids="ignored"), None),
    "refuses-to-list-token-ids": ("chat", Habits(token_ids="refused"), None),
    "caches-at-the-end": ("chat", Habits(caches_at="end"), None),
    "caches-at-admission": ("chat", Habits(caches_at="admission"), None),
    "workers-in-turn": ("chat-three-workers", Habits(), None),
    "serial-queue": ("chat-serial", Habits(), None),
}
