from . import base as base
from . import common as common
from . import fit as fit
from . import inspection as inspection
from .studies import STUDY_TABLES as STUDY_TABLES
from .studies import get_run_and_fit_tables as get_run_and_fit_tables
