//! Columns of text. On a terminal the last one is cut to fit.

use anstyle::Style;
use gpudibs_client::failure::Result;
use gpudibs_pool::text;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use crate::output::{self, FAINT, PLAIN};

const GAP: usize = 2;
/// With less room than this, the last column wraps.
const NARROWEST_LAST: usize = 12;

pub struct Cell {
    pub text: String,
    pub style: Style,
}

pub fn cell(text: impl AsRef<str>) -> Cell {
    styled(PLAIN, text)
}

pub fn styled(style: Style, text: impl AsRef<str>) -> Cell {
    Cell { text: text::printable(text.as_ref()), style }
}

#[derive(Default)]
pub struct Table {
    rows: Vec<Vec<Cell>>,
    cuts: bool,
}

impl Table {
    /// A list under a header. Without one, use `default`, which cuts nothing.
    pub fn new(header: &[&str]) -> Table {
        Table { rows: vec![header.iter().map(|title| styled(FAINT, title)).collect()], cuts: true }
    }

    /// A row may be shorter than the others. Its last cell then runs on across the rest.
    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub fn print(&self) -> Result<()> {
        let terminal = terminal_size::terminal_size_of(std::io::stdout()).filter(|_| self.cuts);
        output::styled(&self.render(terminal.map(|(width, _)| width.0.into())))
    }

    fn render(&self, screen: Option<usize>) -> String {
        let (widths, mut lines) = (self.column_widths(), String::new());
        for row in &self.rows {
            let (last, mut used) = (row.iter().rposition(|cell| !cell.text.is_empty()).unwrap_or(0), 0);
            for (Cell { text, style }, width) in row[..last].iter().zip(&widths) {
                lines += &format!("{style}{text}{style:#}{}", " ".repeat(width - text.width() + GAP));
                used += width + GAP;
            }
            let room = match screen {
                Some(screen) if screen >= used + NARROWEST_LAST => screen - used,
                screen => screen.unwrap_or(usize::MAX),
            };
            if let Some(Cell { text, style }) = row.get(last) {
                lines += &format!("{style}{}{style:#}", cut(text, room));
            }
            lines.push('\n');
        }
        lines
    }

    /// A row's last cell runs on, and so does not widen its column.
    fn column_widths(&self) -> Vec<usize> {
        let mut widths = vec![0; self.rows.iter().map(Vec::len).max().unwrap_or(0)];
        for (_, before_last) in self.rows.iter().filter_map(|row| row.split_last()) {
            for (width, cell) in widths.iter_mut().zip(before_last) {
                *width = cell.text.width().max(*width);
            }
        }
        widths
    }
}

fn cut(text: &str, room: usize) -> String {
    if text.width() <= room {
        text.into()
    } else {
        format!("{}…", text.unicode_truncate(room.saturating_sub(1)).0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_display_width_and_the_last_is_cut_to_the_screen() {
        let mut table = Table::default();
        table.row([cell("名前"), cell("a"), cell("x".repeat(50))]);
        table.row([cell("b"), cell("c\x1b"), cell("")]);
        table.row([cell("d"), cell("runs on")]);
        assert_eq!(table.render(Some(40)), format!("名前  a  {}…\nb     c\nd     runs on\n", "x".repeat(30)));
    }
}
