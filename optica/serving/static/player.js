// Plays one stream of the server's API on a canvas, and sends prompt changes while it plays.

const FPS_WINDOW_FRAMES = 48; // the displayed frame rates are averages over this many frames
const MIN_FPS_FRAMES = 3;

const getElement = (id) => document.getElementById(id);
const canvas = getElement("canvas");
const promptInput = getElement("prompt");
const tokenInput = getElement("token");
const submitButton = getElement("submit-button");
const stopButton = getElement("stop-button");

// { abortController, id } while a stream plays. The id is null until the server has sent it.
let activeStream = null;

function setText(id, text) {
  const element = getElement(id);
  // A screen reader would announce the status again at every assignment.
  if (element.textContent !== text) element.textContent = text;
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

async function sendRequest(method, path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (tokenInput.value) headers.Authorization = `Bearer ${tokenInput.value}`;
  const response = await fetch(`v1/${path}`, { method, headers, signal, body: JSON.stringify(body) });
  if (response.status === 401) {
    tokenInput.hidden = false;
    throw new Error("Enter the server's token.");
  }
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

// Yields the objects of a newline-delimited JSON response.
async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteLine = "";
  while (true) {
    const { value, done } = await reader.read();
    if (done) return;
    const lines = (incompleteLine + value).split("\n");
    incompleteLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function decodeJpeg(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return createImageBitmap(new Blob([bytes]));
}

// Draws frames at the stream's frame rate, and displays the latency and the measured frame rates.
class FramePlayer {
  #frameInterval; // this and all times are in milliseconds
  #requestTime;
  #nextFrameTime = 0;
  #recentFrames = []; // { drawTime, generationSeconds }

  constructor(fps, requestTime) {
    this.#frameInterval = 1000 / fps;
    this.#requestTime = requestTime;
  }

  async playChunk(event, signal) {
    for (const jpeg of event.images) {
      await this.#drawWhenDue(await decodeJpeg(jpeg), signal);
      this.#recordFrame(event.seconds / event.images.length);
    }
    this.#showFrameRates();
  }

  async #drawWhenDue(image, signal) {
    const delay = this.#nextFrameTime - performance.now();
    // Browsers throttle the timers of a hidden tab, which would then fall behind.
    if (delay > 0 && !document.hidden) await sleep(delay);
    signal.throwIfAborted();
    canvas.getContext("2d").drawImage(image, 0, 0);
    image.close();
  }

  #recordFrame(generationSeconds) {
    const now = performance.now();
    const isOnSchedule = Math.abs(now - this.#nextFrameTime) < this.#frameInterval;
    this.#nextFrameTime = (isOnSchedule ? this.#nextFrameTime : now) + this.#frameInterval;
    if (this.#recentFrames.length === 0) {
      setText("first-frame-latency", `${Math.round(now - this.#requestTime)} ms`);
    }
    this.#recentFrames.push({ drawTime: now, generationSeconds });
    if (this.#recentFrames.length > FPS_WINDOW_FRAMES) this.#recentFrames.shift();
  }

  #showFrameRates() {
    const frames = this.#recentFrames;
    if (frames.length < MIN_FPS_FRAMES) return;
    const playbackSeconds = (frames.at(-1).drawTime - frames[0].drawTime) / 1000;
    const generationSeconds = frames.reduce((sum, frame) => sum + frame.generationSeconds, 0);
    setText("playback-fps", ((frames.length - 1) / playbackSeconds).toFixed(1));
    setText("generation-fps", (frames.length / generationSeconds).toFixed(1));
  }
}

async function playStream(stream, prompt) {
  const { signal } = stream.abortController;
  const requestTime = performance.now();
  const seed = Math.floor(Math.random() * 2 ** 32);
  const response = await sendRequest("POST", "streams", { prompt, seed, paced: true }, signal);
  let player = null;
  for await (const event of readEvents(response)) {
    if (event.error) throw new Error(event.error);
    if (event.done) return;
    if (event.id) {
      stream.id = event.id;
      canvas.width = event.width;
      canvas.height = event.height;
      player = new FramePlayer(event.fps, requestTime);
      submitButton.disabled = false;
      setText("status", event.queued ? `Waiting at queue position ${event.queued}` : "Starting");
    } else {
      await player.playChunk(event, signal);
      setText("status", event.prompt);
    }
  }
  throw new Error("The server has closed the stream.");
}

function setActiveStream(stream) {
  activeStream = stream;
  stopButton.disabled = stream === null;
  submitButton.disabled = stream !== null; // until the stream has its id
  submitButton.textContent = stream === null ? "Start" : "Change the prompt";
}

async function runStream(prompt) {
  const stream = { abortController: new AbortController(), id: null };
  setActiveStream(stream);
  try {
    await playStream(stream, prompt);
    setText("status", "The stream has reached its full length.");
  } finally {
    stream.abortController.abort();
    setActiveStream(null);
  }
}

stopButton.onclick = () => activeStream.abortController.abort();

getElement("prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  const prompt = promptInput.value;
  try {
    if (activeStream === null) {
      await runStream(prompt);
    } else {
      await sendRequest("PUT", `streams/${activeStream.id}/prompt`, { prompt });
    }
  } catch (error) {
    setText("status", error.name === "AbortError" ? "Stopped" : error.message);
  }
};
