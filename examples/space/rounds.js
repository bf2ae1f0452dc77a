// Shows the round that the slider points at. Gradio runs this once, with the viewer's container as `element`.
function showRound(step) {
  const slider = element.querySelector("input");
  slider.valueAsNumber += step;
  element.querySelectorAll("figure").forEach((figure, index) => {
    figure.classList.toggle("shown", index + 1 === slider.valueAsNumber);
  });
}

element.addEventListener("input", () => showRound(0));
element.addEventListener("click", (event) => {
  if (event.target.dataset.step) showRound(Number(event.target.dataset.step));
});
