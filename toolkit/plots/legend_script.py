"""The script that lets a click on a precision in the legend hide its marks."""

# In Plotly a trace belongs to one legend group, which here is its backend. So the marks of a hidden
# precision lose their places before each drawing. `encoding` puts the precisions in `meta`.
LEGEND_SCRIPT = """
function followLegend(chart) {
  chart.on("plotly_beforeplot", () => {
    const hidden = chart.data
      .filter(trace => trace.visible === "legendonly")
      .map(trace => trace.meta?.precision);
    for (const trace of chart.data) {
      if (!trace.meta?.precisions) continue;
      trace.meta.x ??= trace.x;
      trace.x = trace.meta.x.map((x, n) => hidden.includes(trace.meta.precisions[n]) ? null : x);
    }
  });
}
"""
