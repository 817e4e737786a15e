import sqlite3

from toolgym.envs import ToolEnv, ToolError, tool

SCHEMA = "CREATE TABLE stock(item TEXT PRIMARY KEY, price INT NOT NULL, count INT NOT NULL CHECK (count >= 0)) STRICT"
MAX_ROWS = 1000
READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
WRITES = {sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE}


class Shop(ToolEnv):
    """Its state is a database. A task gives a reference, or as its goal a query that must come out true."""

    task_file = "tasks.jsonl"
    system_prompt = f"You keep a shop's SQLite database. When you are done, reply without a call.\n{SCHEMA}"

    def initial_state(self, task):
        self.close()
        # An episode's steps never overlap, but they may come from different threads.
        self.state = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self.state.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
        self.state.execute(SCHEMA)
        self.restore(task.setup["stock"])
        return self.state

    def snapshot(self):
        return {item: rest for item, *rest in self.state.execute("SELECT * FROM stock")}

    def restore(self, snapshot):
        self.state.execute("DELETE FROM stock")
        self.state.executemany("INSERT INTO stock VALUES (?, ?, ?)", [(k, *rest) for k, rest in snapshot.items()])

    def goal_met(self, goal):
        return self.state.execute(goal).fetchone() == (1,)

    def close(self):
        if self.state:
            self.state.close()
            self.state = None

    @tool
    def query(self, sql: str) -> list[list]:
        """Run a SELECT, and show its rows."""
        return self._run(sql, READS)

    @tool
    def change(self, sql: str) -> None:
        """Run an INSERT, UPDATE or DELETE."""
        self._run(sql, READS | WRITES)

    def _run(self, sql, allowed):
        """The model's SQL reaches no file, draws nothing at random, and is stopped after a million instructions."""
        self.state.set_authorizer(
            lambda kind, _, name, *__: kind not in allowed or name in ("random", "randomblob", "zeroblob")
        )
        self.state.set_progress_handler(lambda: True, 1_000_000)
        try:
            rows = self.state.execute(sql).fetchmany(MAX_ROWS + 1)
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(str(error)) from None
        finally:
            self.state.set_authorizer(None)
            self.state.set_progress_handler(None, 0)
        if max(len(rows), len(self.snapshot())) > MAX_ROWS:
            raise ToolError(f"A table or a result may have at most {MAX_ROWS} rows.")
        return [[cell.hex() if isinstance(cell, bytes) else cell for cell in row] for row in rows]
