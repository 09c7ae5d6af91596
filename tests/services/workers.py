"""Workers for another process. It imports this module, so this imports little."""

import threading

has_begun = threading.Event()
may_end = threading.Event()


def ask_openai(url, state):
    from openai import OpenAI

    client = OpenAI(base_url=url, api_key="k", max_retries=0)
    return client.chat.completions.create(model="m", messages=[]).choices[0].message.content


def raise_local_error(state):
    class Local(Exception): ...

    raise Local("It has no name that pickle can find.")


def wait_for_the_test(state):
    has_begun.set()
    may_end.wait(30)
