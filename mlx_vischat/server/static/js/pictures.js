// Which files count as pictures and clips. The lists are the server's, not what a browser can show.

export const PICTURE_EXTENSIONS = `
  jpg jpeg jpe jfif mpo png apng webp avif heic heif hif gif bmp dib tif tiff jp2 j2k jpf jpx
  pbm pgm ppm pnm pfm psd qoi ico icns dds pcx sgi ras xbm xpm tga`.trim().split(/\s+/);
const CLIP_EXTENSIONS = "mp4 m4v mov 3gp 3g2 mkv webm avi wmv flv ogv mpg mpeg mts m2ts".split(" ");

const SYSTEM_FOLDERS = ["@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "__MACOSX"];

const accepting = (extensions) => extensions.map((extension) => `.${extension}`).join(",");
export const [ACCEPT_PICTURES, ACCEPT_CLIPS] = [PICTURE_EXTENSIONS, CLIP_EXTENSIONS].map(accepting);

export const extensionOf = (name) => name.match(/\.([^./]+)$/)?.[1].toLowerCase() ?? "";

export const isClip = (name) => CLIP_EXTENSIONS.includes(extensionOf(name));

function reasonToSkip({ name, file }, clips) {
  const parts = name.split("/");
  // The folder that was chosen counts even if it is hidden itself.
  const inside = parts.length > 1 ? parts.slice(1) : parts;
  if (inside.some((part) => part.startsWith(".") || SYSTEM_FOLDERS.includes(part))) return "hidden";
  if (!file) return "can't be opened";
  if (isClip(name)) return clips ? null : "a clip, which only Chat takes";
  return PICTURE_EXTENSIONS.includes(extensionOf(name)) ? null : `not a picture${clips ? " or a clip" : ""}`;
}

export function sortOutFiles(entries, { clips = false } = {}) {
  const taken = [];
  const skipped = [];
  for (const entry of entries) {
    const reason = reasonToSkip(entry, clips);
    if (reason) skipped.push(`${entry.name} (${reason})`);
    else taken.push(entry);
  }
  return { taken, skipped };
}
