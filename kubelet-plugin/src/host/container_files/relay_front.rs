//! Writes the `libcuda.so.1` of a container that has a gate: each function of the driver's API is a stub that leads to
//! the relay in Tessera's library. `shim/src/dispatch/relay.rs` describes the stubs.
//!
//! The driver's few other functions are left to the loader, which finds them in the driver's own library.

use std::path::Path;

use anyhow::{Context, ensure};
use object::Endianness;
use object::elf::*;
use object::write::elf::{Rel, Sym, Writer};

use super::library_file::{
    PAGE, Tables, add_names, exports, reserve_sections, segment, write_dynamic, write_headers, write_section_headers,
};

const RELAY: &str = "tessera_relay";
const STUB_SIZE: usize = 16;
const ENTRY_SIZE: usize = 16;
const RELOCATION_SIZE: u64 = 24;
const BUCKETS: u32 = 509;
/// The null symbol and the relay come before the functions.
const FIRST_FUNCTION: u32 = 2;

fn is_of_api(name: &str) -> bool {
    name.strip_prefix("cu").is_some_and(|rest| rest.starts_with(|letter: char| letter.is_ascii_uppercase()))
}

fn distance(from: usize, to: usize) -> [u8; 4] {
    (to.wrapping_sub(from) as u32).to_le_bytes()
}

/// Room for the relay's address, an entry for each function, and their names.
fn data(functions: &[String]) -> Vec<u8> {
    let mut data = vec![0; ENTRY_SIZE * (1 + functions.len())];
    for (position, name) in functions.iter().enumerate() {
        let entry = ENTRY_SIZE * (1 + position);
        let to_name = distance(entry, data.len());
        data[entry + 12..entry + 16].copy_from_slice(&to_name);
        data.extend(name.bytes().chain([0]));
    }
    data
}

/// `lea r11, [entry]` and `jmp [relay]` for each function, where the stubs and the data start at these addresses.
fn stubs(count: usize, text: usize, data: usize) -> Vec<u8> {
    let mut code = Vec::new();
    for position in 0..count {
        let stub = text + code.len();
        code.extend([0x4c, 0x8d, 0x1d]);
        code.extend(distance(stub + 7, data + ENTRY_SIZE * (1 + position)));
        code.extend([0xff, 0x25]);
        code.extend(distance(stub + 13, data));
        code.extend([0xcc; 3]);
    }
    code
}

/// The file that stands for `library`, and has the loader load the files `needed` in this order.
pub fn write(library: &Path, soname: &str, needed: &[&str]) -> anyhow::Result<Vec<u8>> {
    let (machine, mut functions) = exports(library).with_context(|| format!("reading {}", library.display()))?;
    ensure!(machine == EM_X86_64, "the driver suspends processes only on x86-64");
    functions.retain(|name| is_of_api(name));
    let content = data(&functions);
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::Little, true, &mut bytes);

    let names = add_names(&mut writer, soname, needed);
    let relay_name = writer.add_dynamic_string(RELAY.as_bytes());
    let symbols = Vec::from_iter(functions.iter().map(|name| writer.add_dynamic_string(name.as_bytes())));
    writer.reserve_null_dynamic_symbol_index();
    let relay = writer.reserve_dynamic_symbol_index();
    for _ in &symbols {
        writer.reserve_dynamic_symbol_index();
    }
    let text = reserve_sections(&mut writer);

    // All that comes before the stubs is writable, and only they can be run.
    writer.reserve_file_header();
    writer.reserve_program_headers(4);
    let symbol_count = writer.dynamic_symbol_count();
    let data = writer.reserve(content.len(), ENTRY_SIZE);
    let tables = Tables::reserve(&mut writer, BUCKETS);
    let relocations = writer.reserve_relocations(1, true) as u64;
    let mut numbers = tables.entries(&mut writer);
    numbers.extend([(DT_RELA, relocations), (DT_RELASZ, RELOCATION_SIZE), (DT_RELAENT, RELOCATION_SIZE), (DT_NULL, 0)]);
    let dynamic = writer.reserve_dynamic(names.len() + numbers.len()) as u64;
    let end_of_data = writer.reserved_len() as u64;
    let code_size = functions.len() * STUB_SIZE;
    let first_stub = writer.reserve(code_size, PAGE as usize);
    let code = first_stub as u64..(first_stub + code_size) as u64;
    writer.reserve_shstrtab();
    writer.reserve_section_headers();

    let segments = [
        segment(PT_LOAD, PF_R | PF_W, 0..end_of_data, PAGE),
        segment(PT_LOAD, PF_R | PF_X, code.clone(), PAGE),
        segment(PT_DYNAMIC, PF_R | PF_W, dynamic..end_of_data, 8),
        segment(PT_GNU_STACK, PF_R | PF_W, 0..0, 16),
    ];
    write_headers(&mut writer, machine, &segments)?;
    writer.pad_until(data);
    writer.write(&content);
    writer.write_hash(BUCKETS, symbol_count, |index| {
        Some(hash(functions[index.checked_sub(FIRST_FUNCTION)? as usize].as_bytes()))
    });
    writer.write_null_dynamic_symbol();
    let function = |name, section, st_value| Sym {
        name: Some(name),
        section,
        st_info: STB_GLOBAL << 4 | STT_FUNC,
        st_other: STV_DEFAULT,
        st_shndx: 0,
        st_value,
        st_size: 0,
    };
    writer.write_dynamic_symbol(&function(relay_name, None, 0));
    for (position, name) in symbols.into_iter().enumerate() {
        writer.write_dynamic_symbol(&function(name, Some(text.index), (first_stub + position * STUB_SIZE) as u64));
    }
    writer.write_dynstr();
    writer.write_align_relocation();
    writer
        .write_relocation(true, &Rel { r_offset: data as u64, r_sym: relay.0, r_type: R_X86_64_GLOB_DAT, r_addend: 0 });
    write_dynamic(&mut writer, &names, &numbers)?;
    writer.pad_until(first_stub);
    writer.write(&stubs(functions.len(), first_stub, data));
    writer.write_shstrtab();
    write_section_headers(&mut writer, &text, code, STUB_SIZE as u64, &tables, dynamic);
    Ok(bytes)
}
