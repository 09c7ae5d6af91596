"""Every way to run a graph. Each gives what `invoke` would: the last state, with any interrupts."""

import asyncio
from functools import partial

import pytest


def as_invoke(graph):
    """The options with which `invoke` itself streams."""
    return {"stream_mode": ["updates", "values"], "output_keys": graph.output_channels}


def with_interrupts(state, interrupts):
    return {**state, "__interrupt__": list(interrupts)} if interrupts else state


def final_state(chunks):
    states = [data for mode, data in chunks if mode == "values"]
    pauses = [
        p for mode, data in chunks if mode == "updates" for p in data.get("__interrupt__", ())
    ]
    return with_interrupts(states[-1], pauses)


def stream(graph, *args, **kwargs):
    return final_state(list(graph.stream(*args, **as_invoke(graph), **kwargs)))


async def astream(graph, *args, **kwargs):
    return final_state(
        [chunk async for chunk in graph.astream(*args, **as_invoke(graph), **kwargs)]
    )


def batch(graph, given, config=None, **kwargs):
    return graph.batch([given], config, **kwargs)[0]


async def abatch(graph, given, config=None, **kwargs):
    return (await graph.abatch([given], config, **kwargs))[0]


async def astream_events(version, graph, *args, **kwargs):
    stream = graph.astream_events(*args, version=version, **as_invoke(graph), **kwargs)
    events = [event async for event in stream]
    own = [
        e for e in events if (e["run_id"], e["event"]) == (events[0]["run_id"], "on_chain_stream")
    ]
    return final_state([event["data"]["chunk"] for event in own])


def stream_events_v3(graph, *args, **kwargs):
    with graph.stream_events(
        *args, version="v3", output_keys=graph.output_channels, **kwargs
    ) as run:
        return with_interrupts(as_dict(run.output), {p.id: p for p in run.interrupts}.values())


async def astream_events_v3(graph, *args, **kwargs):
    async with await graph.astream_events(
        *args, version="v3", output_keys=graph.output_channels, **kwargs
    ) as run:
        state, pauses = await run.output(), await run.interrupts()
    return with_interrupts(as_dict(state), {p.id: p for p in pauses}.values())


def as_dict(state):
    """Version 3 gives a dataclass or pydantic state as an object."""
    return state if isinstance(state, dict) else vars(state)


def blocking(function):
    return lambda *args, **kwargs: asyncio.run(function(*args, **kwargs))


# Sync `stream_events` has only version 3.
RUN_MODES = {
    "invoke": lambda graph, *args, **kwargs: graph.invoke(*args, **kwargs),
    "ainvoke": blocking(lambda graph, *args, **kwargs: graph.ainvoke(*args, **kwargs)),
    "stream": stream,
    "astream": blocking(astream),
    "batch": batch,
    "abatch": blocking(abatch),
    "astream_events_v1": blocking(partial(astream_events, "v1")),
    "astream_events_v2": blocking(partial(astream_events, "v2")),
    "astream_events_v3": blocking(astream_events_v3),
    "stream_events_v3": stream_events_v3,
}

# For slow tests, in which only sync against async matters.
sync_and_async = pytest.mark.parametrize("run", ["invoke", "ainvoke"], indirect=True)
