// The contrast ratio (WCAG 2) of each visible text on the page, as [ratio, text].
() => {
  const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha = 1) => {
    Object.assign(pixel, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
  };
  const luminance = () => {
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...pixel.getImageData(0, 0, 1, 1).data].map((value) => linear(value / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  };
  const textOf = (element) =>
    element.matches("textarea, input:not([type=radio], [type=range])")
      ? element.value
      : [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE).map((node) => node.data).join("");

  return [...document.body.querySelectorAll("*")]
    .filter((element) => textOf(element).trim() && element.checkVisibility({ opacityProperty: true }))
    .filter((element) => element.getClientRects().length)
    .map((element) => {
      const styles = [];
      for (let one = element; one; one = one.parentElement) styles.unshift(getComputedStyle(one));
      const inTree = element instanceof SVGElement;
      ["white", ...styles.map((style) => style.backgroundColor)].forEach((colour) => paint(colour));
      if (inTree) paint(getComputedStyle(element.previousElementSibling).fill);
      const behind = luminance();
      paint(styles.at(-1)[inTree ? "fill" : "color"], styles.reduce((alpha, style) => alpha * style.opacity, 1));
      const text = luminance();
      return [(Math.max(text, behind) + 0.05) / (Math.min(text, behind) + 0.05), textOf(element)];
    });
}
