// Draws one chart. Its areas are stacked, and its lines and dots are not.
//
// The picture is 100 by 100 and is stretched to fit, so its labels are text beside it.

import { h } from "./dom.js";
import { sum } from "./formats.js";

const PICTURE = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };

/** The top of the scale is a multiple of the largest of `steps` that it holds twice, or of the first. */
export function plot({ title, unit, steps, series }, givenPoints, time) {
  // One point alone is drawn as a level line.
  const [only] = givenPoints;
  const points = givenPoints.length > 1 ? givenPoints : [{ ...only, at: only.at - 1 }, only];
  const first = points[0];
  const last = points.at(-1);
  const areas = series.filter((one) => one.isArea);
  const heightOf = (some, point) => sum(some.map((one) => one.value(point) ?? 0));

  const highest = Math.max(...points.flatMap((point) => [
    heightOf(areas, point),
    ...series.map((one) => one.value(point) ?? 0),
  ]));
  const step = steps.findLast((size) => 2 * size <= highest) ?? steps[0];
  const ceiling = Math.max(Math.ceil(highest / step), 1) * step;
  const place = (point, value) => {
    const x = (100 * (point.at - first.at)) / (last.at - first.at || 1);
    return `${x.toFixed(2)},${(100 - (100 * value) / ceiling).toFixed(2)}`;
  };

  const shapes = series.map((one) => {
    if (one.isArea) {
      const below = areas.slice(0, areas.indexOf(one));
      const upper = points.map((point) => place(point, heightOf([...below, one], point)));
      const lower = points.map((point) => place(point, heightOf(below, point))).reverse();
      return h(`path.area.${one.colour}`, { d: `M${upper.join(" ")} ${lower.join(" ")}Z` });
    }
    const known = points.filter((point) => one.value(point) != null);
    const places = known.map((point) => place(point, one.value(point)));
    if (one.isDots) {
      return h(`path.dots.${one.colour}`, { d: places.map((at) => `M${at}h0`).join("") });
    }
    return h(`path.curve.${one.colour}`, { d: `M${places.join(" ")}` });
  });

  const description = `${title} from ${time(first.at)} until now. The highest is ${unit(highest)}.`;
  return h("figure.chart", null,
    h("figcaption", null, h("h3", null, title), h("small", null, `0 to ${unit(ceiling)}`)),
    h("svg", { ...PICTURE, "aria-label": description }, shapes),
    h("p.times", null, h("span", null, time(first.at)), h("span", null, "now")),
    h("p.legend", null, series.map((one) => h(`span.${one.colour}`, null, h("i.swatch"), one.label))));
}
