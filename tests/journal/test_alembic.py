"""The database guide's advice on migrations holds on both databases."""

from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData

from copilot_tools import Task, task_workers
from tests.test_docs import EXAMPLE, ROOT, text


def test_the_guides_migration_keeps_the_journal_and_records_the_new_table(make_shop):
    _, (migration, _) = EXAMPLE.findall(text(ROOT / "docs/guides/database.md"))
    shop = make_shop("")
    names = {"engine": shop.engine, "journal": shop.journal}
    exec(migration, names)

    def dropped_by_autogenerate(**options):
        with shop.engine.connect() as db:
            context = MigrationContext.configure(db, opts={"include_schemas": True, **options})
            changes = compare_metadata(context, MetaData())
        return [table.name for kind, table in changes if kind == "remove_table"]

    assert len(dropped_by_autogenerate()) == 4
    assert dropped_by_autogenerate(include_name=names["include_name"]) == ["refunds"]
    workers = task_workers(
        lambda _: shop.write("insert into refunds values (1)"), world=shop.journal
    )
    task = Task("Refund", changes={"refunds": {1: {"id": 1}}})
    (task,) = workers.invoke({"tasks": [task]})["tasks"]
    assert task["status"] == "done"
