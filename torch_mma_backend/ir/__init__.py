"""The frozen records that every stage shares. Import their classes from here, and functions from their modules."""

# ruff: noqa: F401
from .attention import Attention
from .dtype import DType
from .encoding import Encoding
from .factoring import Factors
from .indexing import Access, Dimension, IndexMap, SubAxis, Term
from .operators import Takes
from .pairs import TwoTensors
from .program import Builder, Combine, IndexedDim, Memory, Op, Program, Reduction, Tiles
from .region import Buffer, Follows, Groups, Product, Region, Scaling, Section, Statistic, Store, Types
from .sizes import Size, Symbol
from .substitution import NoSubstitution
from .values import Fields
from .verify import MalformedIR
