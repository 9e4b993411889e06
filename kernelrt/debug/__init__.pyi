# No module may have the name of a function here, which importing that module would hide: `profile` is in `profiling`.

from .bisecting import WrongRewrite as WrongRewrite
from .comparing import Comparison as Comparison
from .comparing import TensorErrors as TensorErrors
from .comparing import compare as compare
from .dumps import Dump as Dump
from .dumps import DumpEntry as DumpEntry
from .dumps import dump as dump
from .hub import model_path as model_path
from .judging import Fault as Fault
from .made_inputs import make_inputs as make_inputs
from .mending import Remedy as Remedy
from .profiling import Cost as Cost
from .profiling import OperatorProfile as OperatorProfile
from .profiling import Profile as Profile
from .profiling import TaskProfile as TaskProfile
from .profiling import profile as profile
from .reporting import report as report
from .tensor_files import read_inputs as read_inputs
from .timeline import write_trace as write_trace
from .work import model_workload as model_workload
