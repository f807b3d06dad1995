//! Text from other people: files as they save them, and strings that are safe to show.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::dir::read_capped;
use crate::{Error, Result, WithPath};

/// The most that a hand-written file may hold.
pub(crate) const CAP: u64 = 4 << 20;

/// Decodes UTF-8, or what a byte order mark announces.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

/// The most that a file of jobs may hold.
pub const JOBS_CAP: u64 = 64 << 20;

/// For files whose values reach jobs, where a guess at a byte would change one.
pub fn decode_exactly(bytes: &[u8], path: &Path) -> Result<String> {
    let fault = |line, why: &str| Err(Error::Settings { path: path.into(), line, why: why.into() });
    if bytes.len() as u64 > JOBS_CAP {
        return fault(None, "it is larger than 64 MB");
    }
    // An .xlsx or .ods file is a zip archive, and an .xls file has this mark of its own.
    if bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(b"\xd0\xcf\x11\xe0") {
        return fault(None, "this is a spreadsheet's own format; save it as CSV");
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(at) => fault(
            Some(text[..at].matches('\n').count() + 1),
            "this is not UTF-8 text; save the file as UTF-8",
        ),
        None => Ok(decode(bytes)),
    }
}

pub fn read_exactly(path: &Path) -> Result<String> {
    decode_exactly(&read_capped(File::open(path).with_path("read", path)?, 0, JOBS_CAP, path)?, path)
}

/// Reads a file that the user named.
pub fn read(path: &Path) -> Result<String> {
    let file = File::open(path).with_path("read", path)?;
    Ok(decode(&read_capped(file, 0, CAP, path)?))
}

/// One line that cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let spaced = text.chars().map(|c| if matches!(c, '\n' | '\r' | '\t') { ' ' } else { c });
    let mut shown = String::with_capacity(text.len());
    shown.extend(spaced.filter(|&c| !steers(c)));
    shown
}

/// Whether a terminal would act on it, or change the order of what follows.
pub fn steers(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// At most `most` characters, ending in `…` if some were cut.
pub fn clipped(text: &str, most: usize) -> String {
    if text.chars().count() <= most {
        return text.into();
    }
    text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
}

/// The last line that is not blank, which is where a program says why it failed.
pub fn last_line(output: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(output);
    let line = text.lines().map(str::trim).rfind(|line| !line.is_empty())?;
    Some(clipped(&printable(line), 300))
}

/// The known word that a mistyped one most resembles.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let likeness = |other: &str| strsim::jaro_winkler(word, other);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// One word that a POSIX shell reads back byte for byte.
pub fn quote(word: impl AsRef<OsStr>) -> Vec<u8> {
    let quoted = shlex::bytes::Quoter::new().allow_nul(true).quote(word.as_ref().as_bytes());
    quoted.expect("only a NUL byte cannot be quoted, and that is allowed").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_never_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2Jb\nc\u{9b}\u{202e}é"), "a[2Jb cé");
    }

    #[test]
    fn byte_order_marks_and_line_endings_make_no_difference() {
        assert_eq!(decode(b"\xef\xbb\xbfa\r\nb\r"), "a\nb\n");
        assert_eq!(decode(b"\xff\xfea\0\r\0\n\0"), "a\n");
    }
}
