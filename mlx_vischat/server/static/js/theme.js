// A script of its own: the rest of the page waits for its store, and would flash in the wrong theme.
const STORED_AS = "vischat-theme";
const { dataset } = document.documentElement;

dataset.theme = localStorage.getItem(STORED_AS) ?? "system";
document.getElementById("theme").addEventListener("click", () => {
  const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  dataset.theme = dataset.theme === opposite ? "system" : opposite;
  localStorage.setItem(STORED_AS, dataset.theme);
});
