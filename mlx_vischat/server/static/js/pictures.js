// Which files count as pictures, clips, recordings and documents. The lists are the server's.

export const PICTURE_EXTENSIONS = `
  jpg jpeg jpe jfif mpo png apng webp avif heic heif hif gif bmp dib tif tiff jp2 j2k jpf jpx
  pbm pgm ppm pnm pfm psd qoi ico icns dds pcx sgi ras xbm xpm tga`.trim().split(/\s+/);
const EXTENSIONS = {
  picture: PICTURE_EXTENSIONS,
  clip: "mp4 m4v mov 3gp 3g2 mkv webm avi wmv flv ogv mpg mpeg mts m2ts".split(" "),
  recording: "wav mp3 m4a m4b aac flac ogg oga opus weba wma aif aiff caf amr".split(" "),
  document: ["pdf"],
};
export const KINDS = Object.keys(EXTENSIONS);

const SYSTEM_FOLDERS = ["@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "__MACOSX"];

/** The `accept` of a file input for these kinds. */
export const accepting = (kinds) => kinds.flatMap((kind) => EXTENSIONS[kind]).map((extension) => `.${extension}`).join(",");

export const extensionOf = (name) => name.match(/\.([^./]+)$/)?.[1].toLowerCase() ?? "";

export const kindOf = (name) => KINDS.find((kind) => EXTENSIONS[kind].includes(extensionOf(name)));

function reasonToSkip({ name, file }, kinds) {
  const parts = name.split("/");
  // The folder that was chosen counts even if it is hidden itself.
  const inside = parts.length > 1 ? parts.slice(1) : parts;
  if (inside.some((part) => part.startsWith(".") || SYSTEM_FOLDERS.includes(part))) return "hidden";
  if (!file) return "can't be opened";
  const kind = kindOf(name);
  if (kinds.includes(kind)) return null;
  return kind ? `a ${kind}, which Chat takes` : `not a ${new Intl.ListFormat("en-GB", { type: "disjunction" }).format(kinds)}`;
}

export function sortOutFiles(entries, kinds) {
  const taken = [];
  const skipped = [];
  for (const entry of entries) {
    const reason = reasonToSkip(entry, kinds);
    if (reason) skipped.push(`${entry.name} (${reason})`);
    else taken.push(entry);
  }
  return { taken, skipped };
}
