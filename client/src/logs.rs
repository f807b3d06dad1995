//! Reading what is new in an attempt's two logs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::str::FromStr;

use gpudibs_jobs::{Attempt, NodeFolder, Stream, files};
use gpudibs_pool::{WithPath, text};

use crate::failure::Result;

const CHUNK: usize = 64 << 10;
/// How many looks NUL bytes get to turn into text.
const NUL_PATIENCE: u32 = 10;

/// Takes the bytes of a log, with the stream on which they are to be shown.
pub type Sink = Rc<dyn Fn(Stream, &[u8]) -> Result<()>>;

/// How logs are shown.
#[derive(Clone)]
pub struct View {
    pub sink: Sink,
    /// Only this many of the last lines of each stream.
    pub lines: Option<u64>,
    /// Both streams go to standard output, in the order in which they were written.
    pub merges: bool,
    /// What stands before each line.
    pub prefix: Option<String>,
    pub nodes: Nodes,
}

/// Whose logs are shown, of a job across hosts.
#[derive(Clone, Copy, PartialEq)]
pub enum Nodes {
    One(usize),
    /// Each line after its node's rank.
    All,
}

impl FromStr for Nodes {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Nodes, &'static str> {
        let rank = || {
            text.parse::<u16>()
                .map(|rank| Nodes::One(rank.into()))
                .map_err(|_| "give a node's rank, from 0, or `all`")
        };
        if text == "all" { Ok(Nodes::All) } else { rank() }
    }
}

impl View {
    /// All of both logs, each on its own stream.
    pub fn new(sink: impl Fn(Stream, &[u8]) -> Result<()> + 'static) -> View {
        View { sink: Rc::new(sink), lines: None, merges: false, prefix: None, nodes: Nodes::One(0) }
    }
}

pub struct Logs {
    pub view: View,
    /// Each with its rank.
    nodes: Vec<(usize, NodeLogs)>,
}

impl Logs {
    /// The attempt is of a job with this many nodes that have logs of their own.
    pub fn open(attempt: &Attempt, nodes: usize, view: View) -> Result<Logs> {
        let open = |rank: usize| {
            let label = (view.nodes == Nodes::All)
                .then(|| format!("{}[{rank}] ", view.prefix.as_deref().unwrap_or_default()));
            let view = View { prefix: label.or(view.prefix.clone()), ..view.clone() };
            Ok((rank, NodeLogs::open(&attempt.of_rank(rank)?, view)?))
        };
        let ranks = match view.nodes {
            Nodes::One(rank) => rank..rank + 1,
            Nodes::All => 0..nodes,
        };
        Ok(Logs { nodes: ranks.map(open).collect::<Result<_>>()?, view })
    }

    /// Copies what is new. Until the job `is_over`, what may not be written yet is held back.
    pub fn copy(&mut self, attempt: &Attempt, is_over: bool) -> Result<()> {
        self.nodes.iter_mut().try_for_each(|(rank, logs)| logs.copy(&attempt.of_rank(*rank)?, is_over))
    }
}

/// The two logs of one node.
struct NodeLogs {
    view: View,
    cursors: [Cursor; 2],
    /// How much of `logs.order` has been followed.
    order_offset: u64,
}

struct Cursor {
    stream: Stream,
    offset: u64,
    /// What is not to be shown, the earliest last.
    skipped: Vec<Range<u64>>,
    waits: u32,
    /// With a prefix: the start of a line whose end has yet to come.
    pending: Vec<u8>,
}

impl NodeLogs {
    fn open(folder: &NodeFolder, view: View) -> Result<NodeLogs> {
        let mut cursors = Stream::BOTH.map(|stream| Cursor {
            stream,
            offset: 0,
            skipped: Vec::new(),
            waits: 0,
            pending: Vec::new(),
        });
        for cursor in &mut cursors {
            if let Some((lines, file)) = view.lines.zip(folder.dir.open_file(cursor.stream.file())?) {
                cursor.skipped =
                    all_but_last(&file, lines).with_path("read", folder.dir.join(cursor.stream.file()))?;
            }
        }
        Ok(NodeLogs { view, cursors, order_offset: 0 })
    }

    fn copy(&mut self, folder: &NodeFolder, is_over: bool) -> Result<()> {
        // Only opening a file anew makes NFS look for more.
        let open = |stream: Stream| -> Result<_> {
            let Some(file) = folder.dir.open_file(stream.file())? else { return Ok(None) };
            Ok(Some((file.metadata().with_path("read", folder.dir.join(stream.file()))?.len(), file)))
        };
        let logs = [open(Stream::Stdout)?, open(Stream::Stderr)?];
        let lengths = logs.each_ref().map(|log| log.as_ref().map_or(0, |(length, _)| *length));
        let mut copy_until = |ends: [u64; 2]| {
            let mut parts = self.cursors.iter_mut().zip(&logs).zip(ends);
            parts.try_for_each(|((cursor, log), end)| {
                log.iter().try_for_each(|(length, file)| {
                    cursor.copy(folder, file, end.min(*length), is_over, &self.view)
                })
            })
        };
        // A turn is noted before the output that follows it, so this has all turns within those lengths.
        if let Some(order) =
            self.view.merges.then(|| folder.dir.open_file(files::LOG_ORDER)).transpose()?.flatten()
        {
            let (mut order, mut line) = (BufReader::new(order), String::new());
            order
                .seek(SeekFrom::Start(self.order_offset))
                .with_path("read", folder.dir.join(files::LOG_ORDER))?;
            while order.read_line(&mut line).is_ok()
                && let Some(ends) = turn_in(&line)
            {
                copy_until(ends)?;
                if ends[0] > lengths[0] || ends[1] > lengths[1] {
                    if !is_over {
                        return Ok(());
                    }
                    break;
                }
                self.order_offset += std::mem::take(&mut line).len() as u64;
            }
        }
        copy_until(lengths)?;
        let mut unended = self.cursors.iter_mut().filter(|cursor| is_over && !cursor.pending.is_empty());
        unended.try_for_each(|cursor| cursor.write(b"\n", &self.view))
    }
}

fn turn_in(line: &str) -> Option<[u64; 2]> {
    let (stdout, stderr) = line.strip_suffix('\n')?.split_once(' ')?;
    Some([stdout.parse().ok()?, stderr.parse().ok()?])
}

impl Cursor {
    fn copy(&mut self, folder: &NodeFolder, file: &File, end: u64, is_over: bool, view: &View) -> Result<()> {
        let trusts_nul = is_over || self.waits >= NUL_PATIENCE;
        while self.offset < end {
            if let Some(skipped) = self.skipped.pop_if(|range| range.start <= self.offset) {
                self.offset = skipped.end;
                continue;
            }
            let until = self.skipped.last().map_or(end, |range| range.start.min(end));
            let mut buffer = vec![0; CHUNK.min((until - self.offset) as usize)];
            let length = file
                .read_at(&mut buffer, self.offset)
                .with_path("read", folder.dir.join(self.stream.file()))?;
            // On NFS, later bytes can reach the server first, and the gap reads as NUL.
            let sure = buffer[..length].iter().position(|&byte| byte == 0 && !trusts_nul).unwrap_or(length);
            if folder.is_mine() {
                self.write(&buffer[..sure], view)?;
            } else {
                let tamed = String::from_utf8_lossy(&buffer[..sure])
                    .replace(|c: char| text::steers(c) && !"\n\r\t".contains(c), "");
                self.write(tamed.as_bytes(), view)?;
            }
            self.offset += sure as u64;
            if sure == 0 {
                self.waits += 1;
                return Ok(());
            }
            self.waits = 0;
        }
        Ok(())
    }

    fn write(&mut self, bytes: &[u8], view: &View) -> Result<()> {
        let prefixed = view.prefix.as_ref().map(|prefix| self.whole_lines(bytes, prefix));
        let bytes = prefixed.as_deref().unwrap_or(bytes);
        (view.sink)(if view.merges { Stream::Stdout } else { self.stream }, bytes)
    }

    /// Other jobs' lines come in between, so a line is shown only once it is whole, and in its last state.
    fn whole_lines(&mut self, bytes: &[u8], prefix: &str) -> Vec<u8> {
        let mut lines = Vec::new();
        for &byte in bytes {
            if self.pending.last() == Some(&b'\r') && !b"\r\n".contains(&byte) {
                self.pending.clear();
            }
            self.pending.push(byte);
            if byte == b'\n' || self.pending.len() >= CHUNK {
                lines.extend(
                    prefix.bytes().chain(self.pending.drain(..)).chain((byte != b'\n').then_some(b'\n')),
                );
            }
        }
        lines
    }
}

/// What to leave out in order to show the last lines, each as a progress bar has left it. The earliest range is last.
/// Reads backwards, so a huge log costs no more than a small one.
fn all_but_last(file: &File, lines: u64) -> io::Result<Vec<Range<u64>>> {
    let length = file.metadata()?.len();
    let (mut skipped, mut left, mut end) = (Vec::new(), lines, length);
    // Of the line that is being read: whether it has text, and where its last state begins.
    let (mut has_text, mut last_state) = (false, (lines == 0).then_some(length));
    let mut buffer = vec![0; CHUNK];
    'chunks: while end > 0 && left > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let chunk = &mut buffer[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        for (at, byte) in chunk.iter().enumerate().rev() {
            let next = start + at as u64 + 1;
            match byte {
                // A newline at the very end starts no line.
                b'\n' if next == length => {}
                b'\r' if !has_text || last_state.is_some() => {}
                b'\n' | b'\r' if left == 1 => {
                    last_state = Some(next);
                    break 'chunks;
                }
                b'\r' => last_state = Some(next),
                b'\n' => {
                    skipped.extend(last_state.take().map(|state| next..state));
                    (left, has_text) = (left - 1, false);
                }
                _ => has_text = true,
            }
        }
        end = start;
    }
    skipped.extend(last_state.map(|state| 0..state));
    Ok(skipped)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn the_last_lines_are_found_in_their_last_state_with_or_without_a_final_newline_and_across_chunks() {
        let long = format!("a\n{}\nc\n", "b".repeat(2 * CHUNK));
        for (text, lines, shown) in [
            ("a\nb\n", 1, "b\n"),
            ("a\nb", 1, "b"),
            ("a\nb\n", 5, "a\nb\n"),
            ("a\n", 0, ""),
            ("", 1, ""),
            (&long, 2, &long[2..]),
            ("a\n1%\r2%\r", 1, "2%\r"),
            ("1%\r2%\r\nb\n1%\r9%\n", 3, "2%\r\nb\n9%\n"),
        ] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(text.as_bytes()).unwrap();
            let mut left = text.to_owned();
            all_but_last(&file, lines)
                .unwrap()
                .into_iter()
                .for_each(|range| left.replace_range(range.start as usize..range.end as usize, ""));
            assert_eq!(left, shown);
        }
    }
}
