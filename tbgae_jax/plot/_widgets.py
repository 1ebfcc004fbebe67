"""A picture that follows its controls in a notebook."""

import base64
import importlib
import io
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_NEAR_ONE = [round(1 - x / 10**digits, 7) for digits in range(3, 7) for x in (7, 5, 3, 2, 1)]
_RATES = [*(i / 20 for i in range(18)), *(i / 100 for i in range(90, 100)), *_NEAR_ONE, 1.0]


def import_ipywidgets() -> Any:
    """The module, which the `plot` extra does not install."""
    try:
        return importlib.import_module("ipywidgets")
    except ImportError as error:
        raise ImportError(
            'Live pictures need ipywidgets. In a clone: pip install ".[notebooks]"'
        ) from error


def live(draw: Callable[..., Axes | Figure], **controls: Any) -> Any:
    """A box with some ipywidgets and the picture that `draw` makes from their values.

    `draw` gets each control's `value` under its keyword, and runs again whenever one changes.
    """
    widgets = import_ipywidgets()
    # An Image, because an Output widget can deadlock `jupyter execute`.
    picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})

    def redraw(_: Any = None) -> None:
        figure: Any = draw(**{name: control.value for name, control in controls.items()}).figure
        png = io.BytesIO()
        figure.savefig(png, format="png", pil_kwargs={"compress_level": 1})
        plt.close(figure)
        picture.value = png.getvalue()

    redraw()
    for control in controls.values():
        control.observe(redraw, "value")

    class LiveBox(widgets.VBox):  # type: ignore[name-defined]
        def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
            """Adds the present picture and text, for a page with no kernel."""
            source = f"data:image/png;base64,{base64.b64encode(picture.value).decode()}"
            texts = (x.value for x in self.children if isinstance(x, widgets.HTML))
            page = f'<img alt="A picture with controls" src="{source}"><br>{"".join(texts)}'
            return super()._repr_mimebundle_(**options) | {"text/html": page}

    return LiveBox([*controls.values(), picture])


def rate_control(description: str, value: float) -> Any:
    """A slider whose steps get finer towards 1, and a field that takes any rate in [0, 1]."""
    widgets = import_ipywidgets()
    slider = widgets.IntSlider(max=len(_RATES) - 1, readout=False, description=description)
    field = widgets.BoundedFloatText(value, min=0, max=1, step=None, layout={"width": "8em"})
    slider.layout.width = "36em"
    widgets.link((field, "value"), (slider, "value"), (_nearest_step, _RATES.__getitem__))
    box = widgets.HBox([slider, field])
    box.add_traits(value=importlib.import_module("traitlets").Float())
    widgets.link((field, "value"), (box, "value"))
    return box


def _nearest_step(rate: float) -> int:
    return int(np.abs(np.subtract(_RATES, rate)).argmin())
