// Opens trials, follows the legend, and tells the server when the page is narrow.

const WIDE_PX = 640;
const STEP_PX = 20; // The server draws again at each step.
// Streamlit may load this file more than once.
const page = window.opgauge ??= {followed: new Set()};

// Streamlit follows the address bar on `popstate`, so a move adds one entry to the history.
function go(url) {
  history.pushState({}, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
  document.querySelector(".stMain").scrollTo(0, 0);
}

function openTrial(points) {
  const [run, key] = points.find(point => point.customdata?.length === 2)?.customdata ?? [];
  if (!key) return;
  const kept = [...new URLSearchParams(location.search)].filter(([name]) => page.shared.includes(name));
  go(`trial?${new URLSearchParams([...kept, ["trial", key], ["of", run]])}`);
}

// Streamlit gives no notice of a new chart, but a press always comes before its click.
function adopt(event) {
  const chart = event.target.closest?.(".js-plotly-plot");
  if (!chart?.on || chart.adoptedWith === chart.on) return;
  chart.adoptedWith = chart.on;
  chart.on("plotly_click", ({points}) => openTrial(points));
  followLegend(chart);
}

function followLink(event) {
  const link = event.target.closest?.("a.inner");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.href);
}

function watchWidth(known, report) {
  const observer = new ResizeObserver(([{contentRect: {width}}]) => {
    const narrow = width < WIDE_PX ? STEP_PX * Math.floor(width / STEP_PX) : null;
    if (width && narrow !== known) report(known = narrow);
  });
  observer.observe(document.querySelector(".stMainBlockContainer"));
  return () => observer.disconnect();
}

export default function ({data, key, setStateValue}) {
  page.shared ??= data.shared;
  if (!page.listens) {
    page.listens = true;
    document.addEventListener("pointerdown", adopt, true);
    document.addEventListener("click", followLink);
  }
  if (!data.url) return watchWidth(data.narrow, narrow => setStateValue("narrow", narrow));
  if (!page.followed.has(key)) {
    page.followed.add(key);
    go(data.url);
  }
}
