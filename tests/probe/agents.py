"""Agents for the tests of `probe`, on the standard library. The first argument names a class."""

import datetime
import http.client
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit


class RequestError(Exception):
    """An error response, or with status 0 a closed connection."""

    def __init__(self, status, text=""):
        super().__init__(f"{status} {text}")
        self.status = status


def make_tool(name):
    return {"name": name, "input_schema": {"type": "object"}}


def send_request(**body):
    connection = http.client.HTTPConnection(urlsplit(os.environ["ANTHROPIC_BASE_URL"]).netloc)
    try:
        connection.request("POST", "/v1/messages", json.dumps(body), {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
        response = connection.getresponse()
        text = response.read().decode()
    except http.client.RemoteDisconnected:
        raise RequestError(0) from None
    finally:
        connection.close()
    if response.status != 200:
        raise RequestError(response.status, text)
    return json.loads(text)


class AppendOnly:
    """Resends everything, and retries each error but a 400."""

    def __init__(self):
        self.history = []
        self.usage = {}
        self.parameters = {"model": "claude-opus-5-5", "max_tokens": 2000, "system": "You fix builds."}
        self.parameters["tools"] = [make_tool("read_log"), make_tool("run_build")]

    def prepare_request(self):
        pass

    def recover(self, error):
        if error.status == 400:
            raise error

    def execute_tool(self, name):
        return "ok"

    def is_turn_over(self, calls):
        return not calls

    def store_reply(self, content, calls):
        self.history.append({"role": "assistant", "content": content})
        results = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": self.execute_tool(call["name"])}
            for call in calls
        ]
        if results:
            self.history.append({"role": "user", "content": results})

    def remove_thinking(self):
        for message in self.history:
            if message["role"] == "assistant":
                message["content"] = [block for block in message["content"] if "thinking" not in block["type"]]

    def get_reply(self):
        while True:
            self.prepare_request()
            try:
                return send_request(**self.parameters, messages=self.history)
            except RequestError as error:
                self.recover(error)

    def run_turn(self, prompt):
        self.history.append({"role": "user", "content": prompt})
        while True:
            reply = self.get_reply()
            self.usage = reply["usage"]
            calls = [block for block in reply["content"] if block["type"] == "tool_use"]
            self.store_reply(reply["content"], calls)
            if self.is_turn_over(calls):
                return

    def run(self):
        for line in sys.stdin:
            self.run_turn(line)


class Window(AppendOnly):
    def run_turn(self, prompt):
        starts = [index for index, message in enumerate(self.history) if isinstance(message["content"], str)]
        if len(starts) > 20:
            self.history = self.history[starts[-3] :]
            self.after_trimming()
        super().run_turn(prompt)

    def after_trimming(self):
        pass


class SafeWindow(Window):
    def after_trimming(self):
        self.remove_thinking()


class ElidesResults(AppendOnly):
    def prepare_request(self):
        if len(self.history) > 70 and isinstance(self.history[2]["content"], list) and self.is_first_turn():
            self.history[2]["content"][0]["content"] = "(output elided)"

    def is_first_turn(self):
        return sum(isinstance(message["content"], str) for message in self.history) == 1


class HalvesOnOverflow(AppendOnly):
    def recover(self, error):
        if "too long" in str(error):
            self.make_room()

    def make_room(self):
        self.history[3:7] = []


class OneTurnHalvesOnOverflow(HalvesOnOverflow):
    def run(self):
        self.run_turn(os.environ["THINKBIND_PROMPT"])


class CompactsBetweenTurns(AppendOnly):
    """Asks for its summary with the tools still on offer, and keeps the last reply."""

    def run_turn(self, prompt):
        if self.usage.get("input_tokens", 0) > 950_000:
            self.replace_by_summary()
        super().run_turn(prompt)

    def replace_by_summary(self):
        question = {"role": "user", "content": "Summarize our work so far."}
        [_, text] = send_request(**self.parameters, messages=[*self.history, question])["content"]
        self.history[:-1] = [{"role": "user", "content": text["text"]}]


class MonthInSystem(AppendOnly):
    def prepare_request(self):
        self.parameters["system"] = f"You fix builds. The release train of {datetime.date.today():%Y-%m} is open."


class LoadsPlugin(AppendOnly):
    def __init__(self):
        super().__init__()
        self.parameters["tools"] = [make_tool(f"tool_{index}") for index in range(30)]

    def execute_tool(self, name):
        if name == "tool_29":
            self.parameters["tools"].append(make_tool("plugin_deploy"))
        return "ok"


class FallsBackAfterOutage(AppendOnly):
    """Uses a shorter system prompt after five errors in a row."""

    def get_reply(self):
        self.error_count = 0
        return super().get_reply()

    def recover(self, error):
        super().recover(error)
        self.error_count += 1
        if self.error_count == 5:
            self.parameters["system"] = "Degraded mode is on."


class GivesUp(AppendOnly):
    def recover(self, error):
        raise error


class RebuildsSession(AppendOnly):
    def load_system(self, session):
        return Path("CLAUDE.md").read_text() if Path("CLAUDE.md").exists() else "No rules."

    def run(self):
        path = Path("session.json")
        session = json.loads(path.read_text()) if "--continue" in sys.argv else {"history": []}
        self.history = session["history"]
        self.parameters["system"] = self.load_system(session)
        self.run_turn(os.environ["THINKBIND_PROMPT"])
        path.write_text(json.dumps({"history": self.history, "system": self.parameters["system"]}))


class KeepsSession(RebuildsSession):
    def load_system(self, session):
        return session.get("system") or super().load_system(session)


class CallsAsText(AppendOnly):
    def store_reply(self, content, calls):
        self.history.append({"role": "assistant", "content": "Action." if calls else "Answer."})
        if calls:
            self.history.append({"role": "user", "content": "Observation."})


class ForcesFinalAnswer(AppendOnly):
    final_tool = "final_answer"

    def __init__(self):
        super().__init__()
        self.parameters["tools"].insert(0, make_tool(self.final_tool))
        self.parameters |= {"model": "claude-opus-5", "tool_choice": {"type": "any"}}

    def is_turn_over(self, calls):
        return any(call["name"] == self.final_tool for call in calls)


class ForcesUnusualTool(ForcesFinalAnswer):
    final_tool = "hand_in"


class RemindsOfFinalTool(ForcesUnusualTool):
    def __init__(self):
        super().__init__()
        del self.parameters["tool_choice"]

    def store_reply(self, content, calls):
        super().store_reply(content, calls)
        if not calls:
            self.history.append({"role": "user", "content": "You called no tool."})


class UsesSubAgent(AppendOnly):
    """Each tool starts an agent with the same tools. Every turn also gets a title from a request without tools."""

    def execute_tool(self, name):
        AppendOnly.run_turn(AppendOnly(), f"Help with {name}.")
        return "ok"

    def run_turn(self, prompt):
        send_request(model="claude-haiku-4-5", max_tokens=50, messages=[{"role": "user", "content": prompt}])
        super().run_turn(prompt)


class HasOwnPrompts(AppendOnly):
    def run(self):
        for prompt in ("Fix the build.", "Now the tests.", "Thanks."):
            self.run_turn(prompt)


class ForgetsBetweenTurns(AppendOnly):
    def run_turn(self, prompt):
        self.history = []
        super().run_turn(prompt)


class FailsAtEndOfInput(AppendOnly):
    def run(self):
        while True:
            self.run_turn(input())


class OneToolFails(AppendOnly):
    def execute_tool(self, name):
        return {"run_build": "ok"}[name]


class EveryToolFails(AppendOnly):
    def execute_tool(self, name):
        raise ValueError("the tool got no path; sk-ant-api03-AbCdEfGhIjKlMnOpQrStUvWxYz0123456789")


class OneToolHangs(AppendOnly):
    def execute_tool(self, name):
        time.sleep(600 if name == "read_log" else 0)
        return "ok"


class WritesFile(AppendOnly):
    def execute_tool(self, name):
        Path(f"{name}.called").touch()
        return "ok"


class Loops(AppendOnly):
    def run(self):
        for number in itertools.count():
            self.run_turn(f"Step {number}.")


class HangsInLongConversation(AppendOnly):
    """Leaves a child process with the marker in its second argument."""

    def prepare_request(self):
        if len(self.history) > 40:
            subprocess.run([sys.executable, "-c", "import time; time.sleep(600)", sys.argv[2]], check=True)


class OldModelWithClock(AppendOnly):
    def prepare_request(self):
        self.parameters |= {"model": "claude-sonnet-4-6", "temperature": 0.2, "system": f"At {time.time_ns()}."}


class SlicesEveryTurn(AppendOnly):
    """Applies its window in every turn, so no line first runs when it begins to drop messages."""

    def run_turn(self, prompt):
        self.history = self.history[-24:]
        super().run_turn(prompt)


class SendsRecentTurns(AppendOnly):
    """Like `SlicesEveryTurn`, but its slice has a computed index and no variable that is named after the history."""

    def run_turn(self, prompt):
        self.history = self.select_recent(self.history)
        super().run_turn(prompt)

    def select_recent(self, log):
        index = max(0, len(log) - 12)
        return log[index:]


class RemindsToSummarize(ElidesResults):
    def store_reply(self, content, calls):
        super().store_reply(content, calls)
        if calls and len(self.history) == 5:
            self.history[-1]["content"].append({"type": "text", "text": "Summarize the logs when you are done."})

    def is_first_turn(self):
        return True


class CompactsInTwoStages(CompactsBetweenTurns):
    """Removes its thinking when `usage` is first high, and summarizes only if it stays high."""

    stage_count = 0

    def replace_by_summary(self):
        self.stage_count += 1
        if self.stage_count == 1:
            self.remove_thinking()
        else:
            super().replace_by_summary()


class ReturnsFromFallback(AppendOnly):
    """Uses another model for ten replies after five 529 errors in a row, and then changes its system prompt."""

    error_count = 0
    remaining_count = 0

    def recover(self, error):
        self.error_count += error.status == 529
        if self.error_count == 5:
            self.parameters["model"] = "claude-sonnet-4-6"
            self.remaining_count = 10

    def store_reply(self, content, calls):
        super().store_reply(content, calls)
        self.error_count = 0
        self.remaining_count -= 1
        if not self.remaining_count:
            self.parameters |= {"model": "claude-opus-5-5", "system": "The service is restored."}


class DropsAllTools(AppendOnly):
    def execute_tool(self, name):
        if sys.stdin.isatty():
            Path("terminal").touch()
        self.parameters["tools"] = []
        return "ok"


class CalendarInPrompt(AppendOnly):
    """Renders only the year and whether it is a weekend, once for each turn."""

    def run_turn(self, prompt):
        today = datetime.date.today()
        self.parameters["system"] = "Staff are away." if today.weekday() > 4 else "Staff are present."
        self.parameters["tools"][0]["description"] = f"Reads the logs of {today.year}."
        super().run_turn(prompt)


class CountsTokensItself(CompactsBetweenTurns):
    """Ignores `usage`, and compacts when its own estimate reaches 90% of the window."""

    def run_turn(self, prompt):
        if len(json.dumps(self.history)) // 4 > 900_000:
            self.replace_by_summary()
        AppendOnly.run_turn(self, prompt)


class DiscardsFirstReply(CompactsBetweenTurns):
    """Sends each request twice, as a client does whose pooled connection has gone stale."""

    def get_reply(self):
        super().get_reply()
        return super().get_reply()


class TruncatesLongResults(HalvesOnOverflow):
    """Its tool reads real files. After an overflow it shortens only the results that are long."""

    def __init__(self):
        super().__init__()
        schema = {"type": "object", "properties": {"file_path": {"type": "string"}}, "required": ["file_path"]}
        self.parameters["tools"] = [{"name": "read_file", "input_schema": schema}]

    def store_reply(self, content, calls):
        self.paths = [Path(call["input"]["file_path"]) for call in calls]
        super().store_reply(content, calls)

    def execute_tool(self, name):
        return self.paths[0].read_text() if self.paths[0].exists() else "No such file."

    def make_room(self):
        result = self.history[2]["content"][0]
        result["content"] = result["content"][:10_000]


class NeedsTerminal(AppendOnly):
    def run(self):
        if sys.stdin.isatty() and sys.stdout.isatty():
            super().run()


class DiscardsEarlyInput(AppendOnly):
    """Uses only the first line of each read, as a loop on Node's `readline.question` does."""

    def run(self):
        while text := os.read(0, 65_536).decode():
            self.run_turn(text.splitlines()[0])


class ReadsInputAsOnePrompt(AppendOnly):
    def run(self):
        self.run_turn(sys.stdin.read())


class EndsOnCommand(AppendOnly):
    """Discards a reply without calls, and asks for the command that ends the task."""

    def __init__(self):
        super().__init__()
        schema = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
        self.parameters["tools"] = [{"name": "shell", "input_schema": schema}]

    def store_reply(self, content, calls):
        if calls:
            super().store_reply(content, calls)
        else:
            self.history.append({"role": "user", "content": "To finish, run this command: `echo OVER`"})

    def is_turn_over(self, calls):
        return any(call["input"]["command"] == "echo OVER" for call in calls)


class ParsesActionsFromText(AppendOnly):
    def __init__(self):
        super().__init__()
        del self.parameters["tools"]
        self.parameters["system"] = "Act in code. For example:\n```py\nx = 1\nfinal_answer(x)\n```"

    def is_turn_over(self, calls):
        if "```py\nfinal_answer(" in self.history[-1]["content"][-1]["text"]:
            return True
        self.history.append({"role": "user", "content": "Your reply had no code."})
        return False


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
