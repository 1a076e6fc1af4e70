// Opens trials, follows the legend, and tells the server when the page is narrow.

const WIDE_PX = 640;
const STEP_PX = 20; // The server draws again at each step.

// Streamlit follows the address bar on `popstate`, so a move adds one entry to the history.
function go(url) {
  history.pushState({}, "", url);
  dispatchEvent(new PopStateEvent("popstate"));
  document.querySelector(".stMain").scrollTo(0, 0);
}

function openTrial(chart, points) {
  const trial = points.find(point => point.customdata?.length === 2)?.customdata;
  if (!trial) return;
  const url = new URL(chart.layout.meta.trial_url, location.href);
  url.searchParams.set("trial", trial[1]);
  url.searchParams.set("of", trial[0]);
  go(url);
}

// Streamlit gives no notice of a new chart, but a press always comes before its click.
function adopt(event) {
  const chart = event.target.closest?.(".js-plotly-plot");
  if (!chart?.on || chart.adoptedWith === chart.on) return;
  chart.adoptedWith = chart.on;
  chart.on("plotly_click", ({points}) => openTrial(chart, points));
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
  const page = window.opgauge ??= {followed: new Set()};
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
