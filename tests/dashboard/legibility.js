// What makes the page hard to read: elements that stick out of the screen, and faint text.
() => {
  const main = document.querySelector('[data-testid="stMain"]');
  const faults = [];
  const ancestors = (one) => (one ? [...ancestors(one.parentElement), one] : []);

  if (main.scrollWidth > main.clientWidth || document.documentElement.scrollWidth > innerWidth) {
    faults.push(`the page is ${main.scrollWidth} px wide`);
  }
  for (const link of document.querySelectorAll('.menu a, [data-testid="stMainMenuButton"]')) {
    const { left, right, top, height } = link.getBoundingClientRect();
    const reached = [left + 2, right - 2].map((x) => document.elementFromPoint(x, top + height / 2));
    if (!reached.every((one) => link.contains(one))) faults.push(`out of reach: ${link.outerHTML}`);
  }

  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  function paint(colour, opacity) {
    Object.assign(pixel, { fillStyle: colour, globalAlpha: opacity }).fillRect(0, 0, 1, 1);
  }
  function luminance() {
    const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 3295 : ((byte / 255 + 0.055) / 1.055) ** 2.4,
    );
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }
  const texts = document.createTreeWalker(main, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const { data, parentElement: owner } = texts.currentNode;
    const isExempt = owner.closest("svg, :disabled, [data-disabled], [disabled], a:not([href])");
    if (!data.trim() || isExempt || !owner.checkVisibility({ opacityProperty: true })) continue;
    let opacity = 1;
    for (const one of ancestors(owner)) {
      // A slider's value floats above the knob that holds it.
      if (one.matches(':has(> [data-testid="stSliderThumbValue"])')) continue;
      const style = getComputedStyle(one);
      opacity *= style.opacity;
      paint(style.backgroundColor, opacity);
    }
    const behind = luminance();
    paint(getComputedStyle(owner).color, opacity);
    const contrast = Math.max(behind / luminance(), luminance() / behind);
    // WCAG's level AA.
    if (contrast < 4.5) faults.push(`contrast ${contrast.toFixed(1)}: ${data.slice(0, 40)}`);
  }
  return [...new Set(faults)];
}
