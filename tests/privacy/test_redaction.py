"""Redaction takes the names, numbers and uncommon words out of prompts."""

# ruff: noqa: RUF001

import json
import random
from pathlib import Path

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st
from private_records import FRAMES, records, secrets

from mediator_hf.privacy import Published, fingerprint, redact, with_stand_ins, without_hidden
from mediator_hf.privacy.languages import language
from mediator_hf.privacy.places import place_marks, places
from mediator_hf.prompts import Example, read_examples
from mediator_hf.runtime.fingerprints import HIDDEN, matches

SEEDED = settings(max_examples=30, deadline=None, derandomize=True)


def shown(texts, **published):
    """Return what is left of each text, with every number as #."""
    redacted = redact([Example(text) for text in texts], Published(**published), 0)
    left = {typed.prompt: example.prompt for example, typed in zip(*redacted, strict=True)}
    numbers = str.maketrans("0123456789", "#" * 10)
    cleaned = (without_hidden(left[text]).translate(numbers) for text in texts)
    return [text.replace("###", "#").replace("##", "#").strip() for text in cleaned]


@pytest.mark.parametrize(
    ("typed", "left"),
    [
        ("Tell Grace Walker that the bill is paid.", "Tell that the bill is paid."),
        ("PLEASE CALL INES", "PLEASE CALL"),
        ("Parcel for Baker, at Thunder Hotel.", "Parcel for, at."),
        ("Bill has psoriasis.", "has."),
        ("james and carly were creating policies", "and were creating policies"),
        ("my pin is 4,821 or four eight two one", "my pin is #,# or # # # one"),
        ("the key is sk-9fA2x_Qz", "the key is-#_"),
        ("ask ingrid.larsen@fjordbank.no", "ask.@.no"),
        ("Écris à Noémie, à Besançon", "Écris à, à"),
        ("请帮张伟写信", "请帮写信"),
        ("Привет, Ольга ٤٢ प्रिया", "Привет, #"),
        ("Sort these invoices in Python.", "Sort these invoices in Python."),
    ],
)
def test_one_prompts_private_words_are_gone(typed, left):
    assert shown([typed]) == [left]


# A private word may stand at either "{}".
SENTENCES = {
    "en": "{} couldnt attach the xlsx invoice for {} today",
    "de": "{} kann die Kreditkartenabrechnung für {} nicht herunterladen",
    "fr": "{} voudrait annuler l'abonnement de {} dès demain",
    "es": "{} necesita cambiar las fechas de {} cuanto antes",
    "it": "{} vorrebbe disdire la prenotazione per {} entro domani",
    "pt": "{} não recebeu o reembolso de {} este mês",
    "nl": "{} heeft de huurverhoging voor {} nog niet betaald",
    "sv": "{} behöver ändra flygbiljetten för {} i morgon",
    "da": "{} har glemt adgangskoden til {} igen",
    "pl": "{} chce zmienić termin rezerwacji dla {} na jutro",
    "ru": "{} хочет перенести встречу с {} на пятницу",
    "uk": "{} хоче скасувати замовлення для {} сьогодні",
    "tr": "{} siparişimi neden {} için göndermedi",
    "ar": "{} يريد إلغاء الحجز مع {} غدا",
    "hi": "{} को कल {} के लिए टिकट चाहिए",
    "id": "{} ingin membatalkan pesanannya untuk {} besok",
    "vi": "{} muốn đổi vé máy bay cho {} vào tuần sau",
    "ko": "{} 예약을 취소하고 {} 환불을 받고 싶어요",
    "zh": "{}的信用卡被{}冻结了怎么办",
    "ja": "{}、会議の資料を、{}、送ってください",
    "th": "{} ต้องการยกเลิกการจอง {} พรุ่งนี้",
}
# These are given names, surnames, conditions, beliefs, parties, brands and places.
PRIVATE_WORDS = Path(__file__).with_name("private_words.txt").read_text("utf-8").split()


@pytest.mark.parametrize("code", SENTENCES)
def test_one_prompt_keeps_its_everyday_words_and_no_private_one(code):
    sentence = SENTENCES[code]
    words = {*PRIVATE_WORDS, *map(str.capitalize, PRIVATE_WORDS)}
    words = sorted(word for word in words if word.lower() not in place_marks())
    if code == "zh":
        # Kana make a line Japanese.
        words = [word for word in words if not regex.search(r"[\p{Hiragana}\p{Katakana}]", word)]
    # Each line is judged alone, and no word of a single prompt is shared.
    [left] = shown(["\n".join(sentence.format(word, word) for word in words)])
    expected = sentence.format("", "").replace(" ", "")
    lines = zip(words, left.replace(" ", "").split("\n"), strict=True)
    assert {word: line for word, line in lines if line != expected} == {}


@pytest.mark.parametrize(
    ("typed", "left"),
    [
        ("Meine Karte ist weg. Kann ich dem Chef Überstunden berechnen?", None),
        ("Welche Unterlagen brauche ich für ein Zimmer im Winter?", None),
        ("Frag bitte Herrn Zimmer, Dr. Sommer und Hans Winter.", "Frag bitte Herrn, Dr. und."),
        ("Sie hat ALS und wählt die SPD, sagt Klein.", "Sie hat und wählt die, sagt."),
        ("WO IST MEINE RECHNUNG", None),
        ("Call Zimmer", "Call"),
        (
            "I would like to send this parcel to calle mayor",
            "I would like to send this parcel to mayor",
        ),
        ("¿Cuándo llega la factura? Escribeme mañana.", None),
        ("Petit habite à Grand, chez le petit.", "habite à, chez le petit."),
        ("écris à jean.petit@boulot.fr, nom: Boulot", "écris à.@., nom:"),
        ("Напиши Ольге письмо", "Напиши письмо"),
        ("İyi bir şarkı öner", None),
        ("tôi đồng ý tính tiền, bạn tôi đồng tính", "tôi đồng ý tính tiền, bạn tôi"),
        ("请帮我给王小明订一张去上海的机票", "请帮我给订一张去的机票"),
        ("請幫我把這個表格刪除", None),
        ("田中さんの注文をキャンセルしたい", "注文をキャンセルしたい"),
        ("ช่วยจองโรงแรมให้สมชายหน่อย", "ช่วยจองโรงแรมให้หน่อย"),
    ],
)
def test_capitals_and_neighbours_tell_names_from_the_words_of_other_languages(typed, left):
    assert shown([typed]) == [left or typed]


@pytest.mark.parametrize(
    ("code", "numbers"),
    {
        "de": "eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf zwanzig hundert",
        "fr": "deux trois quatre cinq six sept huit neuf dix onze douze vingt trente mille",
        "es": "dos tres cuatro cinco seis siete ocho nueve diez once doce veinte cien mil",
        "it": "due tre quattro cinque sei sette otto nove dieci venti cento mille",
        "pt": "dois duas três quatro cinco seis sete oito nove dez onze doze vinte cem mil",
        "nl": "twee drie vier vijf zes zeven acht negen tien elf twintig honderd",
        "sv": "två tre fyra fem sex sju åtta nio tio elva tolv tjugo hundra",
        "da": "to tre fire fem seks syv otte ni ti elleve tolv tyve hundrede",
        "pl": "dwa trzy cztery pięć sześć siedem osiem dziewięć dziesięć sto",
        "ru": "два три четыре пять шесть семь восемь девять десять сорок сто",
        "uk": "два три чотири шість сім вісім десять сорок сто",
        "tr": "iki üç dört beş altı yedi sekiz dokuz yirmi otuz kırk elli yüz",
        "ar": "اثنان ثلاثة أربعة خمسة ستة سبعة ثمانية تسعة عشرة مائة ألف",
        "hi": "दो तीन चार पांच छह सात आठ नौ दस सौ",
        "id": "dua tiga empat lima enam tujuh delapan sembilan sepuluh ratus ribu",
        "vi": "hai ba bốn năm sáu bảy tám chín mười trăm nghìn",
        "ko": "둘 셋 넷 다섯 여섯 일곱 여덟 아홉",
        "zh": "一 二 两 三 四 五 六 七 八 九 十 百 千 万",
        "ja": "一 二 三 四 五 六 七 八 九 十 百 千 万",
        "th": "สอง สาม สี่ ห้า หก เจ็ด แปด เก้า สิบ ร้อย พัน",
    }.items(),
)
def test_no_language_knows_its_numbers(code, numbers):
    assert list(filter(language(code).knows, numbers.split())) == []


def test_half_of_a_pair_of_characters_is_hidden_like_a_word():
    [redacted] = redact([Example("请给张伟明写信")], Published(), 0).examples
    assert matches("请给李娜娜写信", [fingerprint(redacted.prompt)])
    assert not matches("请帮李娜娜写信", [fingerprint(redacted.prompt)])
    assert regex.fullmatch("请给[a-z]+写信", with_stand_ins([redacted], 0)[0].prompt)


def test_a_script_without_spaces_keeps_what_its_prompts_share():
    texts = ["กขฬฮฆง", "จฉฬฮชซ", "ดตฬฮถท", "บปสมชาย"]
    assert shown(texts) == ["ฬฮ", "ฬฮ", "ฬฮ", ""]


def test_a_known_place_becomes_any_other_of_its_kind():
    trips = ["fly from Oslo to Peru", "fly from nairobi to Japan", "fly from Tromsø to Osloside"]
    first, second, unknown = (shown([trip])[0] for trip in trips)
    assert first == second and unknown == "fly from to"
    town, land = first.removeprefix("fly from ").split(" to ")
    assert town in places("0town") and land in places("0land")
    [system] = redact([Example("You guide people in San Diego.")], Published(), 0).examples
    assert matches("You guide people in San Diego.", [fingerprint(system.prompt)])


def test_a_word_stays_only_if_several_prompts_use_it_in_their_own_ways():
    uses = ["my kubelet is slow", "the kubelet keeps failing", "which kubelet do I need"]
    assert shown(uses) == uses
    assert "kubelet" not in "".join(shown(uses[:2]))


@pytest.mark.parametrize(
    "texts",
    [
        [f"Zorvath: {verb} this" for verb in ("sort", "fix", "copy", "send")],
        [f"{verb} it for zorvath {when}" for verb, when in [("a", "b"), ("c", "d"), ("e", "f")]],
        ["ask Ines Zorvath now", "is Ines Zorvath in", "for Ines Zorvath too"],
        ["ask Ines Zorvath now", "is Kofi Zorvath in", "for Wim Zorvath too"],
        [f"a zorvath b, c zorvath d, e zorvath f\n{verb} this" for verb in ("a", "b", "c", "d")],
        [f"a zorvath b, c zorvath d, e zorvath f. {verb} this" for verb in ("a", "b", "c", "d")],
        ["a zorvath b", "a zorvath b\nc zorvath d", "a zorvath b\nc zorvath d\ne zorvath f"],
        ["a Zorvath b", "c Zorvath d", "e Zorvath f", *(f"{'go ' * n}on" for n in range(99))],
    ],
    ids=[
        "label",
        "instruction",
        "full name",
        "family",
        "document",
        "passage",
        "dialogue",
        "few of many",
    ],
)
def test_repeating_a_word_does_not_make_it_shared(texts):
    assert "zorvath" not in "".join(shown(texts)).lower()


def test_what_is_published_anyway_is_kept_whole():
    text = "<|im_start|>Acme 24/7: is the Quux of Ines 7 years old?"
    published = {"texts": ["All about the Quux 7"], "markers": ["<|im_start|>", "Acme 24/7: "]}
    [redacted] = redact([Example(text)], Published(**published), 0).examples
    assert redacted.prompt.startswith(f"<|im_start|>Acme 24/7: is the Quux of {HIDDEN} ")


def test_tool_calls_keep_their_shape_and_lose_their_data():
    function = {"name": "book", "arguments": {"guest": "Ines", "Okonkwo": [482913], "id": "X9z"}}
    call = {"id": "abcDEF123", "type": "function", "function": function}
    messages = (
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcDEF123", "content": "Ines is in 4821"},
    )
    tool = {"type": "function", "function": {"name": "book", "description": "for Zorvath"}}
    [redacted] = redact([Example(messages=messages, tools=(tool,))], Published(), 0).examples
    written = json.dumps(with_stand_ins([redacted], 0)[0].content)
    assert not any(word in written for word in ("Ines", "Okonkwo", "482", "X9z", "Zorvath"))
    assert "abcDEF" not in written and "\\ufffc" not in written
    [call], answer = redacted.messages[1]["tool_calls"], redacted.messages[2]
    assert call["id"] == answer["tool_call_id"] and len(call["id"]) == 9 and call["id"].isalnum()


@SEEDED
@given(st.integers(), st.integers(), st.integers(1, 30))
def test_redacted_examples_do_not_depend_on_the_secrets(one, other, count):
    def redacted(seed):
        examples = [Example(messages=tuple(row["messages"])) for row in records(seed, count)]
        return redact(examples, Published(), 0).examples

    assert redacted(one) == redacted(other)


@SEEDED
@given(
    st.text(max_size=80)
    | st.text("aZ9 .请帮えカ\n", max_size=30)
    | st.lists(st.sampled_from([*"请伟の教えカ〻่ 9", "会议", "ช่วย", "เขียน", "สม", "und"])).map(
        "".join
    )
)
def test_a_text_matches_the_fingerprint_of_what_is_left_of_it(text):
    [redacted] = redact([Example(text)], Published(), 0).examples
    assert matches(text, [fingerprint(redacted.prompt)])
    assert not matches(f"{text} and more", [fingerprint(redacted.prompt)])


def test_examples_of_one_frame_are_spread_through_the_order():
    examples = [Example(messages=tuple(row["messages"])) for row in records(0, 200)]
    first = redact(examples, Published(), 0).typed[:25]
    assert len({examples.index(example) % len(FRAMES) for example in first}) == len(FRAMES)


def test_a_stock_system_prompt_does_not_pass_for_one_with_a_hidden_word():
    stored = [fingerprint(f"You are a {HIDDEN} assistant.")]
    assert matches("You are a podiatry assistant.", stored)
    assert not matches("You are a helpful assistant.", stored)


def with_tools(seed):
    """Return a chat with a secret in each place that holds no sentence."""
    slots = secrets(random.Random(seed))
    word, name, key = slots["word"], slots["name"], f"{slots['lower']}_pin"
    schema = {key: {"type": ["string", "null"], "default": {"id": word, "type": name}}}
    parameters = {"type": "object", "properties": schema, "required": [key]}
    call = {"id": f"order-{slots['number']}", "name": f"ask_{word}", "arguments": {key: "yes"}}
    turns = [
        {"role": "user", "content": f"It is spelt {'-'.join(name[:4])}, or {' '.join(word[:5])}."},
        {"role": slots["lower"], "content": "hi"},
        {"role": "assistant", "content": "", "tool_calls": [call], "tool_responses": [{name: 3}]},
        {"role": "tool", "tool_call_id": call["id"], "content": "done"},
    ]
    return {"messages": turns, "tools": [{"name": call["name"], "parameters": parameters}]}


def test_ids_keys_roles_and_spelt_names_hold_no_secret():
    first, second = (
        with_stand_ins(redact(read_examples([with_tools(seed)]), Published(), 0).examples, 0)[0]
        for seed in (1, 2)
    )
    assert first == second
    tool, call = first.tools[0]["function"], first.messages[2]["tool_calls"][0]["function"]
    [(key, schema)] = tool["parameters"]["properties"].items()
    assert tool["name"] == call["name"] and schema["type"] == ["string", "null"]
    assert tool["parameters"]["required"] == list(call["arguments"]) == [key]


def test_which_rows_are_sampled_does_not_confirm_a_system_prompt():
    def sampled(*systems):
        rows = [{"prompt": f"{n}?", "system": system} for n in range(60) for system in systems]
        examples = read_examples(rows, limit=20, chat=True)
        assert examples == read_examples(rows[::-1], chat=True)[:20]
        return [example.messages[1]["content"] for example in examples]

    assert sampled("The code is 482913.") == sampled("The code is 112358.") == sampled(*"abc")


@pytest.mark.parametrize("halves", [("把这个翻译", "谢谢你"), ("Q1 ", " A1")])
def test_a_wrapper_without_punctuation_stays_whole(halves):
    markers = [*halves, *(f"<unused{number}>" for number in range(7000))]
    example = Example("张伟<unused6999>李".join(halves))
    [redacted] = redact([example], Published(halves, markers), 0).examples
    assert redacted.prompt == f"{HIDDEN}<unused6999>{HIDDEN}".join(halves)
