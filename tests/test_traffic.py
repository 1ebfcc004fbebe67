"""The benchmark's model of memory traffic, on a program whose traffic is known."""

from benchmarks.traffic import count_traffic

PROGRAM = """
%update (a: f32[1000]) -> f32[1000] {
  ROOT %s = f32[1000]{0} scatter(%a, %i, %u), to_apply=%add
}
%lookup (a: f32[1000]) -> f32[2] {
  ROOT %g = f32[2]{0} gather(%a, %i), offset_dims={}
}
ENTRY %main (x: f32[1000]) -> f32[1000] {
  %x = f32[1000]{0} parameter(0)
  %indices = s32[2]{0} parameter(1)
  %view = f32[10,100]{1,0} bitcast(%x)
  %both = (f32[1000]{0}, pred[1000]{0}) fusion(%x, %view), kind=kLoop, calls=%elementwise
  %taken = f32[2]{0} fusion(%x, %indices), kind=kLoop, calls=%lookup
  ROOT %updated = f32[1000]{0} fusion(%x, %indices, %taken), kind=kInput, calls=%update
}
"""


def test_aliases_gathers_and_scatters():
    assert count_traffic(PROGRAM) == [4000 + 5000, 8 + 8, 8 + 8]
