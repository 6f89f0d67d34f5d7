//! Draws the status: GPU by GPU for a few nodes, node by node for more.

use anstyle::{AnsiColor, Style};
use tessera_allocator::capacity::Capacity;
use tessera_api::lending::Standing;

use super::layout::Column;
use super::{GpuView, NodeView, Piece, Report};
use crate::output::{BOLD, GREEN, RED, YELLOW, count, gpus, paint, plain, table};

/// Four cells for each of a GPU's seven compute slices.
const BAR: usize = 28;
const MOST_GPUS_IN_DETAIL: usize = 64;
const MOST_NODES: usize = 25;
const MOST_OWNERS: usize = 8;
const PIECES: [Style; 3] =
    [AnsiColor::Cyan.on_default(), AnsiColor::Blue.on_default(), AnsiColor::Magenta.on_default()];

fn letter(position: usize) -> char {
    ('a'..='z').chain('A'..='Z').nth(position % 52).unwrap_or('a')
}

/// A bar with each slice at its place, so that the holes between slices show.
fn bar_of_slices(columns: &[Column], capacity: Capacity) -> String {
    let draw = |(position, column): (usize, &Column)| {
        let (symbol, style) = match *column {
            Column::Piece(piece) => (letter(piece), PIECES[piece % PIECES.len()]),
            _ if capacity.unavailable > 0.0 => ('!', RED),
            Column::Free if capacity.fragmented > 0.0 => ('.', GREEN),
            Column::Free | Column::Stranded => ('~', YELLOW),
        };
        let cells = (position + 1) * BAR / columns.len() - position * BAR / columns.len();
        paint(style, symbol.to_string().repeat(cells))
    };
    format!("[{}]", String::from_iter(columns.iter().enumerate().map(draw)))
}

/// Each stretch ends where the sum so far does, so rounding never adds up. A piece gets a cell if there is one left.
fn bar(gpu: &GpuView) -> String {
    if let Some(columns) = &gpu.columns {
        return bar_of_slices(columns, gpu.capacity);
    }
    let Capacity { free, fragmented, stranded, unavailable, .. } = gpu.capacity;
    let pieces = gpu.allocations.iter().enumerate().map(|(at, it)| (letter(at), PIECES[at % PIECES.len()], it.gpus, 1));
    let rest = [('.', GREEN, free + fragmented, 0), ('~', YELLOW, stranded, 0), ('!', RED, unavailable, 0)];
    let (mut text, mut sum, mut drawn) = (String::new(), 0.0, 0);
    for (symbol, style, size, least) in pieces.chain(rest) {
        sum += size;
        let end = ((sum * BAR as f64).round() as usize).max(drawn + least).min(BAR);
        text += &paint(style, symbol.to_string().repeat(end - drawn));
        drawn = end;
    }
    format!("[{text}{:1$}]", "", BAR - drawn)
}

fn owner(piece: &Piece) -> String {
    match &piece.pods[..] {
        [] => format!("{}/{} (claim, no pod yet)", piece.namespace, piece.claim),
        [pods @ .., _, _, _, _] => format!("{}/{} and {} more", piece.namespace, piece.pods[0], pods.len() + 3),
        pods => format!("{}/{}", piece.namespace, pods.join(",")),
    }
}

/// Such as ` (suspended)`.
fn loan(piece: &Piece) -> String {
    match (piece.lent, piece.lending.as_ref().map(|pod| pod.standing)) {
        (false, None | Some(Standing::Running)) => String::new(),
        (true, None | Some(Standing::Running)) => " (guest)".into(),
        (false, Some(standing)) => format!(" ({standing})"),
        (true, Some(standing)) => format!(" (guest, {standing})"),
    }
}

fn models(node: &NodeView) -> String {
    let describe = |alike: &[GpuView]| {
        let model = &alike[0].model;
        match node.left_out.iter().filter(|other| *other == model).count() {
            0 => format!("{} x {model}", alike.len()),
            left_out => {
                let shown = node.gpus.iter().filter(|gpu| gpu.model == *model).count();
                format!("{} of {} x {model}", alike.len(), shown + left_out)
            }
        }
    };
    plain(&Vec::from_iter(node.gpus.chunk_by(|a, b| a.model == b.model).map(describe)).join(", "))
}

fn state_of(gpu: &GpuView) -> String {
    match (&gpu.saved_for, gpu.state) {
        (Some(pod), "saved") => format!("saved for {}", plain(pod)),
        (Some(pod), state) => format!("{state}, saved for {}", plain(pod)),
        (None, state) => state.into(),
    }
}

fn percent(part: f64) -> String {
    format!("{:.0}%", part * 100.0)
}

fn in_detail(node: &NodeView, wide: bool) -> String {
    let mut text = paint(BOLD, &node.name);
    if !node.driver_version.is_empty() {
        let models = if node.gpus.is_empty() { "no GPU".into() } else { models(node) };
        text += &format!(": {models}, driver {}, CUDA {}", plain(&node.driver_version), plain(&node.cuda_version));
    }
    text += &node
        .offline
        .as_ref()
        .map_or("\n".into(), |why| format!("\n{}\n", paint(RED, format!("The node {}", plain(why)))));
    let (mut rows, mut faults) = (Vec::new(), String::new());
    for gpu in &node.gpus {
        let Capacity { free, fragmented, stranded, .. } = gpu.capacity;
        let state = paint(
            if gpu.state == "ok" {
                GREEN
            } else if gpu.fault.is_some() {
                RED
            } else {
                YELLOW
            },
            state_of(gpu),
        );
        let mut first =
            Some(vec![gpu.index.to_string(), bar(gpu), state, percent(free + fragmented), percent(stranded)]);
        let mut row =
            |cells: [String; 3]| rows.push([first.take().unwrap_or(vec![String::new(); 5]), cells.into()].concat());
        let shown = if wide { usize::MAX } else { MOST_OWNERS };
        for (at, piece) in gpu.allocations.iter().enumerate().take(shown) {
            row([
                format!("{} {}", paint(PIECES[at % PIECES.len()], letter(at)), piece.size),
                owner(piece) + &loan(piece),
                piece.device.clone(),
            ]);
        }
        match gpu.allocations.len() {
            0 => row([String::new(), String::new(), gpu.name.clone()]),
            all if all > shown => row([String::new(), format!("and {} more", all - shown), String::new()]),
            _ => {}
        }
        faults.extend(gpu.fault.iter().map(|why| format!("GPU {} is unhealthy: {}\n", gpu.index, plain(why))));
    }
    let header = ["GPU", "USE", "STATE", "FREE", "STRANDED", "PIECE", "OWNER", "DEVICE"];
    let gpus = if rows.is_empty() { String::new() } else { table(&header[..if wide { 8 } else { 7 }], rows) };
    let notes = String::from_iter(node.notes.iter().map(|note| format!("Note: {}\n", plain(note))));
    text + &gpus + &faults + &notes + "\n"
}

fn needs_attention(node: &NodeView) -> bool {
    let is_held_back = |gpu: &GpuView| gpu.capacity.unavailable > 0.0 || gpu.fault.is_some() || gpu.saved_for.is_some();
    node.offline.is_some() || !node.notes.is_empty() || node.gpus.iter().any(is_held_back)
}

fn in_brief(all: &[NodeView]) -> String {
    let mut nodes = Vec::from_iter(all);
    if all.len() > MOST_NODES {
        let rank = |it: &NodeView| {
            (needs_attention(it), (it.capacity.stranded * 100.0) as u32, (it.capacity.free * 100.0) as u32)
        };
        nodes.sort_by_key(|it| std::cmp::Reverse(rank(it)));
        nodes.truncate(MOST_NODES);
    }
    let symbol = |gpu: &GpuView| match gpu.capacity {
        it if it.unavailable > 0.0 || gpu.fault.is_some() => paint(RED, '!'),
        it if it.free > 0.0 => paint(GREEN, '.'),
        it if it.fragmented > 0.0 => paint(PIECES[0], '+'),
        it if it.stranded > 0.05 => paint(YELLOW, '~'),
        _ => "#".into(),
    };
    let row = |node: &&NodeView| {
        let state = match node.gpus.iter().find(|gpu| gpu.state != "ok") {
            Some(gpu) => state_of(gpu),
            None if node.offline.is_some() => "offline".into(),
            None => "ok".into(),
        };
        let Capacity { free, fragmented, stranded, .. } = node.capacity;
        vec![
            node.name.clone(),
            node.gpus.iter().map(symbol).collect(),
            state,
            gpus(free + fragmented),
            gpus(stranded),
            models(node),
        ]
    };
    let more = match all.len() - nodes.len() {
        0 => String::new(),
        left => format!("and {}, with less amiss, stranded or free\n", count(left, "more node")),
    };
    table(&["NODE", "GPUS", "STATE", "FREE", "STRANDED", "MODELS"], nodes.iter().map(row))
        + &more
        + "# full  + partly free  . free  ~ stranded  ! unavailable. For one node's owners: kubectl gpu status NODE\n\n"
}

pub fn report(report: &Report, wide: bool, named: bool) -> String {
    let nodes =
        if wide || named || (report.capacity.total as usize <= MOST_GPUS_IN_DETAIL && report.nodes.len() <= MOST_NODES)
        {
            report.nodes.iter().map(|node| in_detail(node, wide)).collect()
        } else {
            in_brief(&report.nodes)
        };
    let row = |name: &str, it: &Capacity| {
        [plain(name), gpus(it.total)].into_iter().chain(it.parts().map(|(_, part)| gpus(part))).collect()
    };
    let rows = report
        .models
        .iter()
        .map(|(model, it)| row(model, it))
        .chain((report.models.len() > 1).then(|| row("All", &report.capacity)));
    nodes + &table(&["MODEL", "GPUS", "ALLOCATED", "FREE", "FRAGMENTED", "STRANDED", "UNAVAILABLE"], rows)
}
