"""Seeded jobs for an order desk, its SQLite database and tools, and the score of a run."""

import random
import sqlite3
from contextlib import closing
from typing import NamedTuple

from langchain_core.tools import StructuredTool, ToolException
from sqlalchemy import create_engine, text

TREES = ["Alder", "Birch", "Cedar", "Elm", "Hazel", "Maple", "Oak", "Pine", "Rowan", "Willow"]
TRADES = ["Bakery", "Books", "Cafe", "Dental", "Farm", "Garage", "Gym", "Hotel", "School", "Studio"]
ITEMS = ["lamp", "kettle", "desk", "chair", "printer", "mirror", "clock", "rug"]
CITIES = ["Leeds", "Porto", "Lyon", "Graz", "Turin", "Ghent", "Malmo", "Cork"]
COLUMNS = ("id", "customer", "item", "status", "city")


class Request(NamedTuple):
    """One task: its words, and the one value that it should change."""

    title: str
    order: int
    column: str
    value: str

    @property
    def changes(self):
        return {"orders": {self.order: {self.column: self.value}}}


class Job(NamedTuple):
    orders: dict[int, dict]
    requests: list[Request]


def make_job(seed):
    """200 orders and four tasks. Two tasks give an order's id, and two need a look-up."""
    rng = random.Random(seed)
    customers = [f"{tree} {trade}" for tree in TREES for trade in TRADES]
    bought = [(customer, item) for customer in customers for item in rng.sample(ITEMS, 2)]
    rng.shuffle(bought)
    orders = {
        id: dict(zip(COLUMNS, (id, *pair, "paid", rng.choice(CITIES)), strict=True))
        for id, pair in enumerate(bought, 1)
    }
    actions = ["refund", "cancel", "move", rng.choice(["refund", "cancel", "move"])]
    rng.shuffle(actions)
    requests = []
    for index, (id, action) in enumerate(zip(rng.sample(sorted(orders), 4), actions, strict=True)):
        order = orders[id]
        name = f"the {order['item']} order of {order['customer']}" if index % 2 else f"order {id}"
        if action == "move":
            city = rng.choice([city for city in CITIES if city != order["city"]])
            title = f"Change the delivery city of {name} to {city}."
            requests.append(Request(title, id, "city", city))
        else:
            status = {"refund": "refunded", "cancel": "cancelled"}[action]
            requests.append(Request(f"{action.title()} {name}.", id, "status", status))
    rng.shuffle(requests)
    return Job(orders, requests)


def create_database(job, path):
    engine = create_engine(f"sqlite:///{path}")
    with engine.begin() as connection:
        columns = "id integer primary key, customer text, item text, status text, city text"
        connection.execute(text(f"create table orders ({columns})"))
        insert = text("insert into orders values (:id, :customer, :item, :status, :city)")
        connection.execute(insert, list(job.orders.values()))
    return engine


def make_tools(engine):
    def update(order_id, column, value):
        with engine.begin() as connection:
            statement = text(f"update orders set {column} = :value where id = :id")
            found = connection.execute(statement, {"value": value, "id": order_id}).rowcount
        if not found:
            raise ToolException(f"There is no order {order_id}. Look its id up with find_orders.")
        return f"Order {order_id}: {column} is now {value}."

    def find_orders(customer: str) -> str:
        """List a customer's orders, with their ids."""
        with engine.connect() as connection:
            query = text("select * from orders where lower(customer) = lower(:customer)")
            rows = connection.execute(query, {"customer": customer}).all()
        if not rows:
            raise ToolException("There is no such customer.")
        return "\n".join(f"Order {row.id}: {row.item}, {row.status}, to {row.city}" for row in rows)

    def refund_order(order_id: int) -> str:
        """Refund an order."""
        return update(order_id, "status", "refunded")

    def cancel_order(order_id: int) -> str:
        """Cancel an order."""
        return update(order_id, "status", "cancelled")

    def set_city(order_id: int, city: str) -> str:
        """Change an order's delivery city."""
        return update(order_id, "city", city)

    functions = [find_orders, refund_order, cancel_order, set_city]
    return [StructuredTool.from_function(each, handle_tool_error=True) for each in functions]


def score(job, path, called_done):
    """Judge a run by the database file, without the code that is being measured."""
    with closing(sqlite3.connect(path)) as connection:
        rows = connection.execute("select * from orders").fetchall()
    changed = {
        (row[0], column, value)
        for row in rows
        for column, value in zip(COLUMNS, row, strict=True)
        if value != job.orders[row[0]][column]
    }
    wanted = [(request.order, request.column, request.value) for request in job.requests]
    right = [change in changed for change in wanted]
    return {
        "tasks": len(wanted),
        "right": sum(right),
        "falsely_done": list(zip(called_done, right, strict=True)).count((True, False)),
        "harmful_writes": len(changed - set(wanted)),
    }
