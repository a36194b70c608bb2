// Measures the page in each frame, and writes what it found as JSON. The pages themselves may run no script.
const LONGEST_WORD = 30;

const wordsOf = (page) => {
  const walker = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT);
  const words = [];
  while (walker.nextNode()) {
    for (const match of walker.currentNode.data.matchAll(/\S+/g)) {
      const range = page.createRange();
      range.setStart(walker.currentNode, match.index);
      range.setEnd(walker.currentNode, match.index + match[0].length);
      const boxes = [...range.getClientRects()].filter((box) => box.width > 0);
      words.push({ text: match[0], lines: new Set(boxes.map((box) => Math.round(box.top))).size });
    }
  }
  return words;
};

const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;

const measure = (view) => {
  const page = view.document;
  const all = (selector) => [...page.querySelectorAll(selector)];
  const box = (element) => element.getBoundingClientRect();
  all("details").forEach((each) => (each.open = true));
  const labels = all("svg text");
  const size = (label) => {
    const { a, b } = label.getScreenCTM();
    return parseFloat(view.getComputedStyle(label).fontSize) * Math.hypot(a, b);
  };
  const isClashing = (label) =>
    box(label).left < 0 ||
    box(label).right > view.innerWidth ||
    labels.some((other) => other !== label && overlap(box(label), box(other)));
  const scrolling = all(".scroll").filter((each) => each.scrollWidth > each.clientWidth + 1);
  return {
    width: page.documentElement.scrollWidth,
    background: view.getComputedStyle(page.body).backgroundColor,
    broken_words: wordsOf(page)
      .filter((word) => word.lines > 1 && word.text.length <= LONGEST_WORD)
      .map((word) => word.text),
    smallest_label: Math.min(...labels.map(size)),
    clashing_labels: labels.filter(isClashing).map((label) => label.textContent),
    failure_width: box(page.querySelector(".is-fail p:last-child")).width,
    scrolling: scrolling.map((each) => ({
      table: each.querySelector("table").className,
      is_marked: view.getComputedStyle(each).backgroundImage !== "none",
    })),
  };
};

addEventListener("load", () => {
  const found = [...document.querySelectorAll("iframe")].map((frame) => measure(frame.contentWindow));
  document.body.textContent = JSON.stringify(found);
});
