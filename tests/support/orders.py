"""The type of an order, and a spreadsheet of two orders, for the tests of input files."""

import datetime
import decimal
import enum

import pydantic

import papayya


class Size(enum.Enum):
    SMALL = "small"


class Order(pydantic.BaseModel):
    id: str
    customer_name: str
    total: decimal.Decimal
    units: int = 1
    day: datetime.date | None = None
    size: Size = Size.SMALL


@papayya.agent("orders")
def typed(order: Order): ...


@papayya.agent("orders-loose")
def loose(row: dict): ...


CLEAN = """\
id,customer_name,total,units,day
007,Zoë Müller,1234.5,2000,2026-03-04
008,Señor Ávila,0.25,3,2026-03-25
"""

EXPECTED = [
    {"id": "007", "customer_name": "Zoë Müller", "total": "1234.5", "units": "2000", "day": "2026-03-04"},
    {"id": "008", "customer_name": "Señor Ávila", "total": "0.25", "units": "3", "day": "2026-03-25"},
]


GERMAN = """\
id;customer_name;total;units;day
007;Zoë Müller;1.234,5;2.000;04.03.2026
008;Señor Ávila;0,25;3;25.03.2026
"""
