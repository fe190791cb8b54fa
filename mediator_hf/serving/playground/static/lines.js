/**
 * Yield the lines of a stream of UTF-8 bytes, as an array for each piece that arrives. The last
 * line is what follows the last line break, so it is empty unless the text was cut short.
 */
export async function* linesOf(stream) {
  const reader = stream.getReader();
  // It is never flushed, since a cut may fall inside a character.
  const decoder = new TextDecoder("utf-8", { fatal: true });
  let rest = "";
  try {
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      const lines = decoder.decode(piece.value, { stream: true }).split(/\r\n?|\n/);
      lines[0] = rest + lines[0];
      rest = lines.pop();
      yield lines;
    }
    yield [rest];
  } finally {
    reader.cancel().catch(() => {});
  }
}
