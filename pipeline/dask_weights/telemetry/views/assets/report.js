// The report: the one load whose data the page carries.

const carried = JSON.parse(document.getElementById("data").textContent);
const showLoad = loadView(document.getElementById("load"), { report: true });
showLoad(carried);
onNewLook(() => showLoad(carried));
