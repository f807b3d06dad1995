//! Data goes to standard output and messages to standard error. Colour appears only on a terminal, and
//! other people's text loses its control characters on the way.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anstream::AutoStream;
use anstyle::{AnsiColor, Style};
use gpudibs_client::failure::{Failure, Kind, Result};
use gpudibs_client::logs::View;
use gpudibs_jobs::{Status, Stream};
use gpudibs_pool::text;
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::termios::{OutputFlags, tcgetattr};
use serde::Serialize;

pub const PLAIN: Style = Style::new();
pub const FAINT: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const NOTE: Style = AnsiColor::Cyan.on_default();
pub const CAUTION: Style = AnsiColor::Yellow.on_default();
pub const ODD: Style = AnsiColor::Magenta.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();

static HAS_PRINTED_JSON: AtomicBool = AtomicBool::new(false);

/// The terminal's, or else `$COLUMNS`, or 80.
pub fn width() -> usize {
    let terminal = terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| width.0.into());
    terminal.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(80)
}

pub fn style_of(status: Status) -> Style {
    match status {
        Status::Queued => CAUTION,
        Status::Starting | Status::Running => NOTE,
        Status::Completed => GOOD,
        Status::Cancelled | Status::Skipped => FAINT,
        Status::Failed | Status::Oom | Status::Timeout | Status::Lost => BAD,
    }
}

/// One line of data.
pub fn line(line: impl AsRef<str>) -> Result<()> {
    styled(&format!("{}\n", text::printable(line.as_ref())))
}

/// Data that the caller has made printable, and coloured.
pub fn styled(text: &str) -> Result<()> {
    // On standard output itself, the stream would make a system call for each piece between two colours.
    let mut adapted = AutoStream::new(Vec::new(), AutoStream::choice(&io::stdout()));
    written(adapted.write_all(text.as_bytes()).and_then(|()| io::stdout().write_all(&adapted.into_inner())))
}

pub fn json(value: &impl Serialize) -> Result<()> {
    json_between("", value, "\n")
}

pub fn json_between(before: &str, value: &impl Serialize, after: &str) -> Result<()> {
    print_json(before, serde_json::to_string_pretty(value), after)
}

pub fn json_line(value: &impl Serialize) -> Result<()> {
    print_json("", serde_json::to_string(value), "\n")
}

/// For `--json`: prints the failure, unless the command has printed its one object.
pub fn report_as_json(failure: &Failure) {
    if !HAS_PRINTED_JSON.load(Relaxed) {
        // The failure goes to standard error too.
        let _ = json(&failure.object(None));
    }
}

/// The start or the end of an object that is printed piece by piece.
pub fn json_piece(text: &str) -> Result<()> {
    print_json(text, Ok(String::new()), "")
}

fn print_json(before: &str, json: serde_json::Result<String>, after: &str) -> Result<()> {
    let json = json.map_err(|error| Failure::failed(error.to_string()))?;
    HAS_PRINTED_JSON.store(true, Relaxed);
    // JSON allows the upper control characters unescaped, and terminals obey them.
    let mut escaped = String::from(before);
    for c in json.chars() {
        match c {
            '\u{7f}'.. if text::steers(c) => escaped += &format!("\\u{:04x}", u32::from(c)),
            _ => escaped.push(c),
        }
    }
    written(io::stdout().write_all((escaped + after).as_bytes()))
}

/// Text that a spreadsheet would take for a formula gets an apostrophe before it.
pub fn csv(rows: &[Vec<String>]) -> Result<()> {
    let as_text = |cell: &String| match text::printable(cell) {
        cell if cell.trim_start().starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err() => {
            format!("'{cell}")
        }
        cell => cell,
    };
    let mut bytes = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut bytes);
    rows.iter()
        .try_for_each(|row| writer.write_record(row.iter().map(as_text)))
        .map_err(|error| Failure::failed(error.to_string()))?;
    drop(writer);
    written(io::stdout().write_all(&bytes))
}

/// Shown only if standard error is a terminal.
pub fn progress(doing: &'static str, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:30}] {pos}/{len} {msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(steps as u64).with_style(style.progress_chars("=> ")).with_prefix(doing)
}

/// Prints to standard output without tearing the bar.
pub fn above<T>(progress: &ProgressBar, print: impl FnOnce() -> T) -> T {
    if io::stdout().is_terminal() { progress.suspend(print) } else { print() }
}

pub fn say(line: impl AsRef<str>) {
    // There is nowhere else to report that standard error is closed.
    let _ = io::stderr().write_all(format!("{}{}", text::printable(line.as_ref()), line_end()).as_bytes());
}

/// While a shell has the terminal, that does not return to the first column by itself.
fn line_end() -> &'static str {
    let is_raw = tcgetattr(io::stderr()).is_ok_and(|modes| !modes.output_flags.contains(OutputFlags::OPOST));
    if is_raw { "\r\n" } else { "\n" }
}

/// Prints a warning only once, however many jobs of a sweep cause it.
pub fn warn(message: impl AsRef<str>) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if GIVEN.lock().map_or(true, |mut given| given.insert(message.as_ref().into())) {
        labelled(CAUTION, "warning", message.as_ref());
    }
}

pub fn report(failure: &Failure) {
    if failure.kind != Kind::ClosedPipe {
        labelled(BAD, "error", &failure.message);
        failure.details.iter().for_each(|line| say(format!("  {line}")));
        failure.hint.iter().for_each(|text| hint(text));
    }
}

pub fn hint(text: &str) {
    labelled(NOTE, "hint", text);
}

fn labelled(style: Style, label: &str, message: &str) {
    let style = style.bold();
    // There is nowhere else to report that standard error is closed.
    let _ = anstream::stderr()
        .write_all(format!("{style}{label}:{style:#} {}{}", text::printable(message), line_end()).as_bytes());
}

pub fn written(result: io::Result<()>) -> Result<()> {
    result.map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::new(Kind::ClosedPipe, "the output was closed"),
        _ => Failure::failed(format!("cannot write the output: {error}")),
    })
}

/// A job's logs, each on this process's stream of the same name.
pub fn log_view() -> View {
    View::new(|stream, bytes| {
        written(match stream {
            Stream::Stderr => io::stderr().write_all(bytes),
            Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        })
    })
}
